#include "tests/support/random_problem.h"

#include "generator/files.h"

static uint64_t random_state;

void reseed(int index) {
  const char *seed = ft_environment("FLASHT_TEST_SEED");
  random_state = (seed ? (uint64_t)strtoull(seed, NULL, 10) << 32 : 0) + (uint64_t)index;
}

int below(int limit) { return (int)(next_random(&random_state) % (uint64_t)limit); }

static void draw_features(flasht_problem *problem) {
  if (below(2)) problem->window_left = 0;
  if (below(4) == 0) problem->window_right = 0;
  if (below(4) == 0) problem->chunk = 1;
  if (below(3) == 0) problem->softcap = 1;
  if (below(3) == 0) problem->alibi_slopes = ANY_VALUES;
  if (below(3) == 0) problem->sinks = ANY_VALUES;
}

static void draw_explicit_features(flasht_problem *problem) {
  if (below(2)) problem->mask.data = ANY_VALUES;
  if (below(2)) problem->block_mask.data = ANY_VALUES;
  if (below(2)) problem->bias.data = ANY_VALUES;
  if (below(2)) problem->bias_dtype = FLASHT_FP32;
  if (below(3) == 0) problem->dropout = 0.5;
}

void draw_key(kernel_choice *choice) {
  *choice = (kernel_choice){.problem = usual_problem(100, 100), .ragged = below(3) == 0};
  flasht_problem *problem = &choice->problem;
  problem->dtype = PICK(int, FLASHT_FP16, FLASHT_BF16);
  problem->causal = below(3);
  problem->head_dim = below(2) ? PICK(int, 64, 128, 192, 256) : 8 + 8 * below(32);
  problem->value_dim = below(3) ? problem->head_dim : 8 + 8 * below(32);
  if (below(2)) draw_features(problem);
  if (below(3) == 0) draw_explicit_features(problem);
}

// A cache leaves the consumers fewer registers.
bool has_a_plan(const kernel_choice *choice) {
  flasht_problem problem = choice->problem;
  problem.cache_seqlens = choice->cache ? ANY_VALUES : NULL;
  return flasht_supported(&problem) != FLASHT_ERROR_UNSUPPORTED;
}

// On, just under or just over the edge of a tile, a warpgroup or a warp.
static int64_t draw_length(int tile, int most_tiles) {
  const int length = tile * below(most_tiles + 1) + PICK(int, 0, 0, 0, 16, 64, below(tile)) + below(3) - 1;
  return length < 0 ? 1 : length;
}

static void draw_strides(flasht_problem *problem, ft_tensor_id id) {
  flasht_tensor *tensor = (flasht_tensor *)ft_tensor_of(problem, id);
  const ft_extent extent = ft_extent_of(problem, id);
  int64_t *const strides[] = {&tensor->head_stride, &tensor->row_stride, &tensor->batch_stride};
  const int64_t sizes[] = {extent.heads, extent.rows, extent.batch};
  const int first = below(3), direction = 1 + below(2);
  const bool of_scores = (int)id >= FT_HEAD_TENSOR_COUNT;
  int64_t span = extent.columns;
  for (int i = 0; i < 3; i++) {
    const int axis = (first + direction * i) % 3;
    *strides[axis] = 0;
    if (of_scores && !ft_is_result(id) && below(3) == 0) continue;
    const int64_t piece = of_scores ? 8 : 16 / ft_element_bytes(problem, id);
    *strides[axis] = of_scores && below(2) ? (span + 15) / 16 * 16 : span + piece * PICK(int, 0, 0, 1, 5);
    span = *strides[axis] * (sizes[axis] > 0 ? sizes[axis] : 1);
  }
}

enum { MOST_SEQUENCES = 4 };

typedef struct {
  int32_t offsets[MOST_SEQUENCES + 1], used[MOST_SEQUENCES];
} sequence_lengths;

// Returns the rows in all.
static int64_t draw_sequences(int64_t batch, int tile, int most_tiles, sequence_lengths *lengths) {
  lengths->offsets[0] = PICK(int, 0, 0, 5);
  for (int64_t i = 0; i < batch; i++) {
    lengths->used[i] = (int32_t)draw_length(tile, most_tiles);
    lengths->offsets[i + 1] = lengths->offsets[i] + lengths->used[i] + PICK(int, 0, 0, 3);
  }
  return lengths->offsets[batch] + PICK(int, 0, 0, 7);
}

static int64_t longest_slot(int64_t batch, const sequence_lengths *lengths, int64_t least) {
  for (int64_t i = 0; i < batch; i++)
    if (lengths->offsets[i + 1] - lengths->offsets[i] > least) least = lengths->offsets[i + 1] - lengths->offsets[i];
  return least;
}

static void draw_feature_values(const kernel_choice *choice, flasht_problem *problem) {
  static const uint64_t ON_THE_DEVICE = 0xfedcba9876543210;
  if (problem->window_left >= 0) problem->window_left = draw_length(choice->block_n, 4);
  if (problem->window_right >= 0) problem->window_right = draw_length(choice->block_n, 1);
  if (problem->chunk > 0) problem->chunk = 1 + draw_length(choice->block_n, 4);
  if (problem->softcap > 0) problem->softcap = PICK(double, 0.5, 5, 50);
  if (problem->window_left >= 0 && below(2)) problem->kv_length += 3 * choice->block_n + choice->block_m;
  if (below(4) == 0) problem->scale = PICK(double, 1, 0.01, -0.2);
  if (problem->dropout > 0) problem->dropout = PICK(double, 0.1, 0.5);
  problem->alibi_batch_stride = below(2) * problem->heads;
  problem->block_mask_rows = PICK(int, choice->block_m, 128, 7, 50);
  problem->block_mask_keys = PICK(int, choice->block_n, 128, 7, 50);
  problem->dropout_seed = next_random(&random_state);
  problem->dropout_offset = next_random(&random_state);
  problem->dropout_seed_pointer = below(2) ? &ON_THE_DEVICE : NULL;
  problem->dropout_offset_pointer = below(2) ? &ON_THE_DEVICE : NULL;
}

typedef struct {
  int32_t lengths[MOST_SEQUENCES], entries[MOST_SEQUENCES], padding[MOST_SEQUENCES];
  sequence_lengths added;
} cache_arrays;

static void draw_new_keys(flasht_problem *problem, cache_arrays *arrays) {
  if (below(2)) {
    problem->new_length = 1 + below(20);
  } else {
    problem->total_k = draw_sequences(problem->batch, 4, 2, &arrays->added);
    problem->cu_seqlens_k = arrays->added.offsets;
  }
  problem->kv_length += problem->cu_seqlens_k ? longest_slot(problem->batch, &arrays->added, 0) : problem->new_length;
  if (below(2) || problem->q_dtype == FLASHT_E4M3) return;
  problem->rotary_cos = problem->rotary_sin = ANY_VALUES;
  problem->rotary_dim = 2 + 2 * (int64_t)below((int)problem->head_dim / 2);
  problem->rotary_seqlens = below(3) ? NULL : arrays->entries;
  problem->rotary_length = problem->kv_length + MOST_SEQUENCES + ft_extent_of(problem, FT_Q).rows;
  problem->rotary_interleaved = below(2);
  problem->rotary_dtype = below(2) * FLASHT_FP32;
}

static void draw_cache(const kernel_choice *choice, flasht_problem *problem, cache_arrays *arrays) {
  problem->kv_length += 1 + below(40);
  problem->cu_seqlens_k = problem->seqused_k = NULL;
  problem->cache_entries = problem->batch + 1;
  for (int i = 0; i < problem->batch; i++) {
    arrays->lengths[i] = (int32_t)ft_at_most(draw_length(choice->block_n, 5), problem->kv_length);
    arrays->padding[i] = below(arrays->lengths[i] / 2 + 1);
    arrays->entries[i] = (int32_t)problem->batch - i;
  }
  problem->cache_seqlens = arrays->lengths;
  problem->cache_leftpad = below(3) ? NULL : arrays->padding;
  problem->cache_batch_idx = choice->paged || below(2) ? NULL : arrays->entries;
  problem->plan = below(2) ? ANY_VALUES : NULL;
  if (below(2)) draw_new_keys(problem, arrays);
  if (!choice->paged) return;
  problem->page_table = ANY_VALUES;
  problem->page_size = PICK(int, 1, 3, 16, 16, 24, 64, 256);
  problem->page_table_stride = ft_divide_up(problem->kv_length, problem->page_size) + below(3);
  problem->cache_entries = problem->batch * problem->page_table_stride + 1;
}

workload draw_workload(const kernel_choice *choice) {
  flasht_problem problem = choice->problem;
  problem.device = below(ft_cuda.device_count > 1 && on_emulator() ? ft_cuda.device_count : 1);
  problem.batch = 1 + below(choice->ragged ? MOST_SEQUENCES : 2);
  problem.kv_heads = 1 + below(2);
  problem.heads = problem.kv_heads * (1 + below(4 - (int)problem.kv_heads));
  problem.q_length = draw_length(choice->block_m, 2);
  problem.kv_length = below(4) ? draw_length(choice->block_n, 4) : problem.q_length;
  problem.splits = problem.pass == FLASHT_FORWARD ? PICK(int, 0, 1, 2, 5) : 0;
  draw_feature_values(choice, &problem);
  sequence_lengths queries, keys;
  if (choice->ragged) {
    problem.total_q = draw_sequences(problem.batch, choice->block_m, 1, &queries);
    problem.total_k = draw_sequences(problem.batch, choice->block_n, 3, &keys);
    problem.cu_seqlens_q = queries.offsets;
    problem.cu_seqlens_k = keys.offsets;
    problem.seqused_q = below(2) ? queries.used : NULL;
    problem.seqused_k = below(2) ? keys.used : NULL;
    if (ft_has_masks(&problem) || problem.bias.data || ft_has_block_descales(&problem)) {
      problem.q_length = longest_slot(problem.batch, &queries, problem.q_length);
      problem.kv_length = longest_slot(problem.batch, &keys, problem.kv_length);
    }
  }
  cache_arrays cache;
  if (choice->cache) draw_cache(choice, &problem, &cache);
  for (ft_tensor_id id = 0; id < FT_TENSOR_COUNT; id++) draw_strides(&problem, id);

  workload work = make_workload(problem, next_random(&random_state));
  if (below(3) == 0) scale_values(&work, FT_Q, 5);
  const int key_rows = (int)ft_extent_of(&problem, FT_K).rows;
  if (below(3) == 0 && key_rows > 0 && !choice->cache) boost_key(&work, below(key_rows), PICK(int, 15, 60, 200));
  return work;
}
