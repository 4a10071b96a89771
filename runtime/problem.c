#include "runtime/problem.h"

#include <float.h>
#include <inttypes.h>
#include <math.h>
#include <string.h>

enum {
  ALIGNMENT = 16,
  MAX_HEAD_DIM = 256,
  MAX_SIZE = 1000000000,  // kernels add two sizes in an int
  SMALLEST_BLOCK = 16,
  DECODE_ROWS = 64,
  SHORT_KEYS = 4096,
  LARGEST_STRUCT = 1 << 16,
};
static const int64_t MAX_STRIDE = (INT64_C(1) << 40) / FT_ELEMENT_BYTES - 1;  // a tensor map's limit
static const size_t FIRST_STRUCT_BYTES = offsetof(flasht_problem, schedule) + sizeof(const char *);

const char *const ft_tensor_names[FT_TENSOR_COUNT] = {"q", "k", "v", "out"};

void flasht_problem_init_sized(flasht_problem *problem, size_t size) {
  const flasht_tensor dense = {NULL, FLASHT_AUTO, FLASHT_AUTO, FLASHT_AUTO};
  const flasht_problem defaults = {.size = size,
                                   .kv_heads = FLASHT_AUTO,
                                   .kv_length = FLASHT_AUTO,
                                   .value_dim = FLASHT_AUTO,
                                   .scale = FLASHT_AUTO_SCALE,
                                   .q = dense,
                                   .k = dense,
                                   .v = dense,
                                   .out = dense,
                                   .device = FLASHT_AUTO,
                                   .window_left = -1,
                                   .window_right = -1,
                                   .total_q = FLASHT_AUTO,
                                   .total_k = FLASHT_AUTO};
  if (!problem) return;
  memset(problem, 0, size);
  memcpy(problem, &defaults, size < sizeof defaults ? size : sizeof defaults);
}

const flasht_tensor *ft_tensor_of(const flasht_problem *problem, ft_tensor_id id) {
  const flasht_tensor *const tensors[] = {&problem->q, &problem->k, &problem->v, &problem->out};
  return tensors[id];
}

bool ft_is_ragged(const flasht_problem *problem) { return problem->cu_seqlens_q != NULL; }

static int64_t blocks_per_head(const flasht_problem *problem, int64_t block_m) {
  if (ft_is_ragged(problem)) return problem->total_q / block_m + problem->batch;
  return (problem->q_length + block_m - 1) / block_m * problem->batch;
}

int64_t ft_block_count(const flasht_problem *problem, int64_t block_m) {
  return blocks_per_head(problem, block_m) * problem->heads;
}

ft_arrays ft_arrays_of(const flasht_problem *problem) {
  return (ft_arrays){{{"lse", problem->lse},
                      {"alibi_slopes", problem->alibi_slopes},
                      {"sinks", problem->sinks},
                      {"cu_seqlens_q", problem->cu_seqlens_q},
                      {"cu_seqlens_k", problem->cu_seqlens_k},
                      {"seqused_q", problem->seqused_q},
                      {"seqused_k", problem->seqused_k}}};
}

ft_extent ft_extent_of(const flasht_problem *problem, ft_tensor_id id) {
  const bool of_keys = id == FT_K || id == FT_V, of_values = id == FT_V || id == FT_OUT;
  ft_extent extent = {problem->batch, of_keys ? problem->kv_length : problem->q_length,
                      of_keys ? problem->kv_heads : problem->heads, of_values ? problem->value_dim : problem->head_dim};
  if (ft_is_ragged(problem)) extent.batch = 1, extent.rows = of_keys ? problem->total_k : problem->total_q;
  return extent;
}

bool ft_is_empty(const flasht_problem *problem, ft_tensor_id id) {
  const ft_extent extent = ft_extent_of(problem, id);
  return extent.batch == 0 || extent.rows == 0 || extent.heads == 0;
}

static bool copy_any_release(const flasht_problem *given, flasht_problem *problem, ft_error *error) {
  if (!given) return FT_FAIL(error, FT_INVALID, "the problem is NULL");
  if (given->size < FIRST_STRUCT_BYTES || given->size > LARGEST_STRUCT)
    return FT_FAIL(error, FT_INVALID, "problem.size is %zu: start with flasht_problem_init", given->size);
  for (size_t i = sizeof *problem; i < given->size; i++)
    if (((const char *)given)[i] != 0)
      return FT_FAIL(error, FT_UNSUPPORTED, "the problem sets a field that FlashT %s does not have: upgrade libflasht",
                     FLASHT_VERSION);
  flasht_problem_init(problem);
  memcpy(problem, given, given->size < sizeof *problem ? given->size : sizeof *problem);
  problem->size = sizeof *problem;
  return true;
}

static void default_to(int64_t *field, int64_t value) {
  if (*field == FLASHT_AUTO) *field = value;
}

static bool check_size(const char *name, int64_t size, ft_error *error) {
  return (size >= 0 && size <= MAX_SIZE) ||
         FT_FAIL(error, FT_INVALID, "%s is %" PRId64 ": it must be from 0 to %d", name, size, MAX_SIZE);
}

static bool check_dimension(const char *name, int64_t size, ft_error *error) {
  return (size > 0 && size <= MAX_HEAD_DIM && size % 8 == 0) ||
         FT_FAIL(error, size > 0 ? FT_UNSUPPORTED : FT_INVALID,
                 "%s is %" PRId64 ": it must be a multiple of 8 from 8 to %d%s", name, size, MAX_HEAD_DIM,
                 size > 0 && size < MAX_HEAD_DIM ? "; pad with zeros" : "");
}

static bool check_raggedness(const flasht_problem *problem, ft_error *error) {
  if (!problem->cu_seqlens_q != !problem->cu_seqlens_k)
    return FT_FAIL(error, FT_INVALID, "a ragged batch needs both cu_seqlens_q and cu_seqlens_k");
  if (!ft_is_ragged(problem) && (problem->seqused_q || problem->seqused_k))
    return FT_FAIL(error, FT_UNSUPPORTED, "seqused needs a ragged batch: set cu_seqlens_q and cu_seqlens_k too");
  if (ft_is_ragged(problem) && (problem->total_q == FLASHT_AUTO || problem->total_k == FLASHT_AUTO))
    return FT_FAIL(error, FT_INVALID, "a ragged batch needs total_q and total_k, the rows of its tensors");
  return !ft_is_ragged(problem) ||
         (check_size("total_q", problem->total_q, error) && check_size("total_k", problem->total_k, error));
}

static bool resolve_sizes(flasht_problem *problem, ft_error *error) {
  default_to(&problem->kv_heads, problem->heads);
  default_to(&problem->kv_length, problem->q_length);
  default_to(&problem->value_dim, problem->head_dim);
  if (!check_size("batch", problem->batch, error) || !check_size("heads", problem->heads, error) ||
      !check_size("kv_heads", problem->kv_heads, error) || !check_size("q_length", problem->q_length, error) ||
      !check_size("kv_length", problem->kv_length, error) || !check_dimension("head_dim", problem->head_dim, error) ||
      !check_dimension("value_dim", problem->value_dim, error))
    return false;
  if (problem->heads > 0 && (problem->kv_heads == 0 || problem->heads % problem->kv_heads != 0))
    return FT_FAIL(error, FT_INVALID, "heads (%" PRId64 ") must be a multiple of kv_heads (%" PRId64 ")",
                   problem->heads, problem->kv_heads);
  if (problem->heads > 0 && blocks_per_head(problem, SMALLEST_BLOCK) > INT32_MAX / problem->heads)
    return FT_FAIL(error, FT_UNSUPPORTED, "batch x heads x q_length / %d is over 2^31: split the batch",
                   SMALLEST_BLOCK);
  return true;
}

static bool resolve_options(flasht_problem *problem, ft_error *error) {
  if (problem->dtype != FLASHT_FP16 && problem->dtype != FLASHT_BF16)
    return FT_FAIL(error, FT_UNSUPPORTED, "dtype is %d: set it to FLASHT_FP16 or FLASHT_BF16", problem->dtype);
  if (problem->causal < FLASHT_CAUSAL_NONE || problem->causal > FLASHT_CAUSAL_TOP_LEFT)
    return FT_FAIL(error, FT_INVALID, "causal is %d: set it to one of FLASHT_CAUSAL_*", problem->causal);
  if (problem->device < 0 && problem->device != FLASHT_AUTO)
    return FT_FAIL(error, FT_INVALID, "device is %" PRId64 ": set it to a GPU's number or FLASHT_AUTO",
                   problem->device);
  if (problem->scale == FLASHT_AUTO_SCALE) problem->scale = 1 / sqrt((double)problem->head_dim);
  return fabs(problem->scale) <= FLT_MAX ||
         FT_FAIL(error, FT_INVALID, "scale is %g: it must be finite as a float", problem->scale);
}

static bool check_arrays(const flasht_problem *problem, ft_error *error) {
  const ft_arrays arrays = ft_arrays_of(problem);
  for (int i = 0; i < FT_ARRAY_COUNT; i++)
    if ((uintptr_t)arrays.at[i].data % 4 != 0)
      return FT_FAIL(error, FT_INVALID, "%s (%p) is not aligned to 4 bytes", arrays.at[i].name, arrays.at[i].data);
  return true;
}

static bool check_modifiers(const flasht_problem *problem, ft_error *error) {
  if (!(problem->softcap >= 0 && problem->softcap <= FLT_MAX))
    return FT_FAIL(error, FT_INVALID, "softcap is %g: it must be positive and finite as a float, or 0 for none",
                   problem->softcap);
  return check_size("chunk", problem->chunk, error) &&
         check_size("alibi_batch_stride", problem->alibi_batch_stride, error);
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

static bool resolve_tensor(flasht_problem *problem, ft_tensor_id id, ft_error *error) {
  flasht_tensor *tensor = (flasht_tensor *)ft_tensor_of(problem, id);
  const char *name = ft_tensor_names[id];
  const ft_extent extent = ft_extent_of(problem, id);
  const bool empty = ft_is_empty(problem, id);
  const axis axes[3] = {{"head", extent.heads, &tensor->head_stride},
                        {"row", extent.rows, &tensor->row_stride},
                        {"batch", extent.batch, &tensor->batch_stride}};
  int64_t dense = extent.columns;
  for (const axis *next = axes; next < axes + 3; next++) {
    default_to(next->stride, dense);
    if (__builtin_mul_overflow(dense, next->size, &dense)) dense = INT64_MAX;
    // Frameworks leave anything in a stride that is never used.
    if (empty || next->size == 1) *next->stride = extent.columns;
    if (*next->stride < 0 || *next->stride > MAX_STRIDE || *next->stride % (ALIGNMENT / FT_ELEMENT_BYTES) != 0)
      return FT_FAIL(error, FT_INVALID,
                     "%s.%s_stride is %" PRId64
                     " elements: it must be a multiple of 16 bytes, from 0 to 2^40; "
                     "copy %s to a dense array",
                     name, next->name, *next->stride, name);
  }
  if (empty) return true;
  if ((uintptr_t)tensor->data % ALIGNMENT != 0)
    return FT_FAIL(error, FT_INVALID, "%s (%p) is not aligned to %d bytes: copy it to memory that is", name,
                   tensor->data, ALIGNMENT);
  if (id != FT_OUT && tensor->data && tensor->data == problem->out.data)
    return FT_FAIL(error, FT_INVALID, "out is the same memory as %s: give it its own", name);
  return id != FT_OUT || is_free_of_overlap(axes, extent.columns) ||
         FT_FAIL(error, FT_INVALID, "out's strides make it overlap itself: give each row its own memory");
}

bool ft_resolve_problem(const flasht_problem *given, flasht_problem *problem, ft_error *error) {
  if (!copy_any_release(given, problem, error) || !check_raggedness(problem, error) || !resolve_sizes(problem, error) ||
      !resolve_options(problem, error))
    return false;
  for (ft_tensor_id id = 0; id < FT_TENSOR_COUNT; id++)
    if (!resolve_tensor(problem, id, error)) return false;
  return check_arrays(problem, error) && check_modifiers(problem, error);
}

bool ft_require_pointers(const flasht_problem *problem, ft_error *error) {
  for (ft_tensor_id id = 0; id < FT_TENSOR_COUNT; id++)
    if (!ft_is_empty(problem, id) && !ft_tensor_of(problem, id)->data)
      return FT_FAIL(error, FT_INVALID, "%s.data is NULL: point it at device memory", ft_tensor_names[id]);
  return true;
}

static ft_shape shape_of(const flasht_problem *problem) {
  if (problem->q_length <= DECODE_ROWS) return FT_SHAPE_DECODE;
  return problem->kv_length <= SHORT_KEYS ? FT_SHAPE_SHORT : FT_SHAPE_LONG;
}

ft_key ft_key_of(const flasht_problem *problem, int arch) {
  return (ft_key){.arch = arch,
                  .dtype = problem->dtype == FLASHT_FP16 ? FT_FP16 : FT_BF16,
                  .head_dim = (int)problem->head_dim,
                  .value_dim = (int)problem->value_dim,
                  .causal = problem->causal != FLASHT_CAUSAL_NONE || problem->window_right >= 0,
                  .features = {[FT_WINDOW] = problem->window_left >= 0,
                               [FT_CHUNK] = problem->chunk > 0,
                               [FT_SOFTCAP] = problem->softcap > 0,
                               [FT_ALIBI] = problem->alibi_slopes != NULL,
                               [FT_SINKS] = problem->sinks != NULL,
                               [FT_RAGGED] = ft_is_ragged(problem)},
                  .shape = (int)shape_of(problem)};
}
