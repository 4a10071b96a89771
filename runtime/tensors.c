#include "runtime/tensors.h"

#include <inttypes.h>

#include "runtime/band.h"

enum { ROW_ALIGNMENT = 16 };
static const int64_t MAX_STRIDE_BYTES = (INT64_C(1) << 40) - 1;  // a tensor map's limit

#define FIELD(name) #name, offsetof(flasht_problem, name)
static const struct {
  const char *name;
  size_t offset;
  bool is_result;
} TENSORS[FT_TENSOR_COUNT] = {
    [FT_Q] = {FIELD(q), false},          [FT_K] = {FIELD(k), false},
    [FT_V] = {FIELD(v), false},          [FT_OUT] = {FIELD(out), true},
    [FT_D_OUT] = {FIELD(d_out), false},  [FT_D_Q] = {FIELD(d_q), true},
    [FT_D_K] = {FIELD(d_k), true},       [FT_D_V] = {FIELD(d_v), true},
    [FT_D_BIAS] = {FIELD(d_bias), true}, [FT_NEW_K] = {FIELD(new_k), false},
    [FT_NEW_V] = {FIELD(new_v), false},  [FT_QV] = {FIELD(qv), false},
    [FT_MASK] = {FIELD(mask), false},    [FT_BLOCK_MASK] = {FIELD(block_mask), false},
    [FT_BIAS] = {FIELD(bias), false},    [FT_RUNNING_OUT] = {FIELD(running_out), true},
};

bool ft_is_ragged(const flasht_problem *problem) { return problem->cu_seqlens_q != NULL; }

bool ft_has_cache(const flasht_problem *problem) {
  return problem->cache_seqlens || problem->cache_batch_idx || problem->cache_leftpad || problem->page_table;
}

bool ft_has_masks(const flasht_problem *problem) {
  return (problem->mask.data && !problem->draft_mask) || problem->block_mask.data ||
         (problem->mask_mod.text && !ft_band_of_mod(problem).is_band);
}

const flasht_tensor *ft_descales_of(const flasht_problem *problem, ft_tensor_id id) {
  return id == FT_Q ? &problem->q_descale : id == FT_K ? &problem->k_descale : &problem->v_descale;
}

static bool varies_by_row(const flasht_tensor *tensor) { return tensor->data && tensor->row_stride != 0; }

bool ft_has_block_descales(const flasht_problem *problem) {
  return varies_by_row(&problem->q_descale) || varies_by_row(&problem->k_descale) || varies_by_row(&problem->v_descale);
}

ft_tensor_id ft_holder_of(const flasht_problem *problem, ft_tensor_id id) {
  return !problem->latent ? id : id == FT_V ? FT_K : id == FT_NEW_V ? FT_NEW_K : id;
}

const char *ft_tensor_name(ft_tensor_id id) { return TENSORS[id].name; }

bool ft_is_result(ft_tensor_id id) { return TENSORS[id].is_result; }

const flasht_tensor *ft_tensor_of(const flasht_problem *problem, ft_tensor_id id) {
  return (const flasht_tensor *)((const char *)problem + TENSORS[id].offset);
}

int64_t ft_element_bytes(const flasht_problem *problem, ft_tensor_id id) {
  if (id == FT_MASK || id == FT_BLOCK_MASK) return 1;
  if (problem->q_dtype == FLASHT_E4M3 && (id == FT_Q || id == FT_NEW_K || id == FT_NEW_V)) return 1;
  if (problem->kv_dtype == FLASHT_E4M3 && (id == FT_K || id == FT_V)) return 1;
  return id == FT_D_BIAS || id == FT_RUNNING_OUT || (id == FT_BIAS && problem->bias_dtype == FLASHT_FP32)
             ? 4
             : FT_ELEMENT_BYTES;
}

// What a gradient belongs to, or else the tensor itself.
static ft_tensor_id primal_of(ft_tensor_id id) {
  static const ft_tensor_id PRIMALS[] = {FT_OUT, FT_Q, FT_K, FT_V};
  return id >= FT_D_OUT && id <= FT_D_V ? PRIMALS[id - FT_D_OUT] : id;
}

bool ft_has_ragged_rows(const flasht_problem *problem, ft_tensor_id id) {
  switch (primal_of(id)) {
    case FT_Q:
    case FT_QV:
    case FT_OUT: return ft_is_ragged(problem);
    case FT_K:
    case FT_V: return problem->cu_seqlens_k && !ft_has_cache(problem);
    case FT_NEW_K:
    case FT_NEW_V: return problem->cu_seqlens_k && ft_has_cache(problem);
    default: return false;
  }
}

static ft_extent extent_over_keys(const flasht_problem *problem, ft_tensor_id id) {
  const int64_t rows = id == FT_BLOCK_MASK ? problem->block_mask_rows : 1;
  const int64_t keys = id == FT_BLOCK_MASK ? problem->block_mask_keys : 1;
  if (!ft_tensor_of(problem, id)->data) return (ft_extent){0};
  const int64_t covered = id == FT_MASK && problem->draft_mask ? problem->q_length : problem->kv_length;
  return (ft_extent){problem->batch, ft_divide_up(problem->q_length, rows), problem->heads,
                     ft_divide_up(covered, keys)};
}

ft_extent ft_extent_of(const flasht_problem *problem, ft_tensor_id id) {
  if (problem->pass != FLASHT_BACKWARD && (primal_of(id) != id || id == FT_D_BIAS)) return (ft_extent){0};
  if ((int)id >= FT_HEAD_TENSOR_COUNT) return extent_over_keys(problem, id);
  if (id == FT_RUNNING_OUT && !(problem->pass == FLASHT_MERGE && problem->running_out.data)) return (ft_extent){0};
  id = id == FT_RUNNING_OUT ? FT_OUT : primal_of(id);
  if (problem->pass == FLASHT_MERGE && id != FT_OUT) return (ft_extent){0};
  if (id == FT_QV && !problem->qv.data) return (ft_extent){0};
  const bool of_queries = id == FT_Q || id == FT_OUT || id == FT_QV;
  const bool of_values = id == FT_V || id == FT_OUT || id == FT_NEW_V || id == FT_QV;
  ft_extent extent = {problem->batch, of_queries ? problem->q_length : problem->kv_length,
                      of_queries ? problem->heads : problem->kv_heads,
                      of_values ? problem->value_dim : problem->head_dim};
  if (id == FT_Q && problem->qv.data) extent.columns -= problem->value_dim;
  if (ft_has_ragged_rows(problem, id)) {
    extent.batch = 1;
    extent.rows = of_queries ? problem->total_q : problem->total_k;
  } else if (id == FT_NEW_K || id == FT_NEW_V) {
    extent.rows = problem->new_length;
  } else if (!of_queries && ft_has_cache(problem)) {
    extent.batch = problem->cache_entries;
    if (problem->page_table) extent.rows = problem->page_size;
  }
  return extent;
}

int64_t ft_longest_allowed(const flasht_problem *problem, ft_tensor_id id) {
  bool is_size = !ft_has_ragged_rows(problem, id) || varies_by_row(ft_descales_of(problem, id)) ||
                 (id == FT_K && varies_by_row(&problem->v_descale)) || (id == FT_Q && problem->draft_mask) ||
                 problem->mask_mod.text;
  for (ft_tensor_id scores = FT_MASK; scores < FT_TENSOR_COUNT; scores++)
    is_size |= id == FT_K ? ft_tensor_of(problem, scores)->data != NULL : varies_by_row(ft_tensor_of(problem, scores));
  if (is_size) return id == FT_K ? problem->kv_length : problem->q_length;
  return id == FT_K ? problem->total_k : problem->total_q;
}

int64_t ft_descales_per_head(const flasht_problem *problem, ft_tensor_id id) {
  const int64_t rows = ft_extent_of(problem, id).rows;
  return ft_is_ragged(problem) ? rows / FLASHT_DESCALE_ROWS + problem->batch
                               : ft_divide_up(rows, FLASHT_DESCALE_ROWS) * problem->batch;
}

bool ft_is_empty(const flasht_problem *problem, ft_tensor_id id) {
  const ft_extent extent = ft_extent_of(problem, id);
  return extent.batch == 0 || extent.rows == 0 || extent.heads == 0 || extent.columns == 0;
}

ft_arrays ft_arrays_of(const flasht_problem *problem) {
  const unsigned rotary_bytes = problem->rotary_dtype == FLASHT_FP32 ? 4 : FT_ELEMENT_BYTES;
#define ARRAY(name, alignment) {#name, problem->name, alignment}
  return (ft_arrays){{ARRAY(lse, 4),
                      ARRAY(alibi_slopes, 4),
                      ARRAY(sinks, 4),
                      ARRAY(cu_seqlens_q, 4),
                      ARRAY(cu_seqlens_k, 4),
                      ARRAY(seqused_q, 4),
                      ARRAY(seqused_k, 4),
                      ARRAY(dropout_seed_pointer, 8),
                      ARRAY(dropout_offset_pointer, 8),
                      ARRAY(cache_seqlens, 4),
                      ARRAY(cache_batch_idx, 4),
                      ARRAY(cache_leftpad, 4),
                      ARRAY(page_table, 4),
                      ARRAY(rotary_cos, rotary_bytes),
                      ARRAY(rotary_sin, rotary_bytes),
                      ARRAY(rotary_seqlens, 4),
                      ARRAY(d_lse, 4),
                      ARRAY(running_lse, 4),
                      ARRAY(d_sinks, 4),
                      ARRAY(out_residual, 8),
                      ARRAY(q_descale.data, 4),
                      ARRAY(k_descale.data, 4),
                      ARRAY(v_descale.data, 4)}};
#undef ARRAY
}

typedef struct {
  const char *name;
  int64_t size, *stride;
} axis;

// True when each axis steps past everything that the narrower axes span.
static bool is_free_of_overlap(const axis axes[3], int64_t columns) {
  for (int i = 0; i < 3; i++) {
    double span = (double)columns;
    for (int j = 0; j < 3; j++)
      if (*axes[j].stride < *axes[i].stride || (*axes[j].stride == *axes[i].stride && j < i))
        span += (double)(axes[j].size - 1) * (double)*axes[j].stride;
    if (axes[i].size > 1 && (double)*axes[i].stride < span) return false;
  }
  return true;
}

// The backward pass only reads out.
static bool is_written(const flasht_problem *problem, ft_tensor_id id) {
  return ft_is_result(id) && !(id == FT_OUT && problem->pass == FLASHT_BACKWARD);
}

static bool check_writable(const flasht_problem *problem, ft_tensor_id id, const axis axes[3], ft_error *error) {
  if (id == FT_D_BIAS && !problem->deterministic) return true;
  const bool appended_to = (id == FT_K || id == FT_V) && !ft_is_empty(problem, FT_NEW_K);
  return !(is_written(problem, id) || appended_to) || is_free_of_overlap(axes, ft_extent_of(problem, id).columns) ||
         FT_FAIL(error, FT_INVALID, "%s's strides make it overlap itself: give each row its own memory",
                 TENSORS[id].name);
}

static bool resolve_tensor(flasht_problem *problem, ft_tensor_id id, ft_error *error) {
  flasht_tensor *tensor = (flasht_tensor *)ft_tensor_of(problem, id);
  if (ft_holder_of(problem, id) != id) {
    *tensor = *ft_tensor_of(problem, ft_holder_of(problem, id));
    return true;
  }
  if (ft_is_empty(problem, id)) {
    tensor->batch_stride = tensor->row_stride = tensor->head_stride = 0;
    return true;
  }
  const char *name = TENSORS[id].name;
  const ft_extent extent = ft_extent_of(problem, id);
  const bool of_heads = (int)id < FT_HEAD_TENSOR_COUNT;
  const int64_t bytes = ft_element_bytes(problem, id), alignment = of_heads ? ROW_ALIGNMENT : bytes;
  const bool is_one_row = extent.batch == 1 && extent.rows == 1 && extent.heads == 1;
  if (of_heads && !is_one_row && !tensor->batch_stride && !tensor->row_stride && !tensor->head_stride)
    return FT_FAIL(error, FT_INVALID,
                   "%s's strides are all 0: set %s.data alone to keep the dense strides of flasht_problem_init", name,
                   name);
  const axis heads = {"head", extent.heads, &tensor->head_stride}, rows = {"row", extent.rows, &tensor->row_stride};
  const axis axes[3] = {
      of_heads ? heads : rows, of_heads ? rows : heads, {"batch", extent.batch, &tensor->batch_stride}};
  int64_t dense = extent.columns;
  for (const axis *next = axes; next < axes + 3; next++) {
    if (*next->stride == FLASHT_AUTO) *next->stride = dense;
    if (__builtin_mul_overflow(dense, next->size, &dense)) dense = INT64_MAX;
    // Frameworks leave anything in a stride that is never used.
    if (next->size == 1) *next->stride = of_heads ? extent.columns : 0;
    if (*next->stride < 0 || *next->stride > MAX_STRIDE_BYTES / bytes || *next->stride * bytes % alignment != 0)
      return FT_FAIL(error, FT_INVALID,
                     "%s.%s_stride is %" PRId64
                     " elements: it must be %sfrom 0 to 2^40 bytes; copy %s to a dense array",
                     name, next->name, *next->stride, of_heads ? "a multiple of 16 bytes, " : "", name);
  }
  if ((uintptr_t)tensor->data % (uintptr_t)alignment != 0)
    return FT_FAIL(error, FT_INVALID, "%s (%p) is not aligned to %d bytes: copy it to memory that is", name,
                   tensor->data, (int)alignment);
  return check_writable(problem, id, axes, error);
}

bool ft_resolve_tensors(flasht_problem *problem, ft_error *error) {
  for (ft_tensor_id id = 0; id < FT_TENSOR_COUNT; id++)
    if (!resolve_tensor(problem, id, error)) return false;
  const ft_arrays arrays = ft_arrays_of(problem);
  for (int i = 0; i < FT_ARRAY_COUNT; i++)
    if ((uintptr_t)arrays.at[i].data & (arrays.at[i].alignment - 1))
      return FT_FAIL(error, FT_INVALID, "%s (%p) is not aligned to %u bytes", arrays.at[i].name, arrays.at[i].data,
                     arrays.at[i].alignment);
  return true;
}

static bool check_apart(const flasht_problem *problem, ft_tensor_id result, ft_error *error) {
  const void *data = ft_tensor_of(problem, result)->data;
  for (ft_tensor_id other = 0; data && other < FT_TENSOR_COUNT; other++)
    if (other != result && ft_tensor_of(problem, other)->data == data && !ft_is_empty(problem, other) &&
        !ft_is_empty(problem, result))
      return FT_FAIL(error, FT_INVALID, "%s is the same memory as %s: give it its own", TENSORS[result].name,
                     TENSORS[other].name);
  return true;
}

bool ft_require_pointers(const flasht_problem *problem, ft_error *error) {
  for (ft_tensor_id id = 0; id < FT_TENSOR_COUNT; id++)
    if (is_written(problem, id) && !check_apart(problem, id, error)) return false;
  for (ft_tensor_id id = 0; id < FT_TENSOR_COUNT; id++)
    if (!ft_tensor_of(problem, id)->data && !ft_is_empty(problem, id))
      return FT_FAIL(error, FT_INVALID, "%s.data is NULL: point it at device memory", TENSORS[id].name);
  return problem->pass != FLASHT_BACKWARD || problem->lse || ft_is_empty(problem, FT_OUT) ||
         FT_FAIL(error, FT_INVALID, "lse is NULL: the backward pass needs what the forward pass wrote there");
}
