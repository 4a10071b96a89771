// Seeded random problems and schedules. FLASHT_TEST_SEED picks another sample.
#include <stdio.h>

#include "generator/files.h"
#include "tests/support/kernel_test.h"

enum { KERNELS = 128, PROBLEMS_PER_KERNEL = 7 };

static uint64_t random_state;

static void reseed(int index) {
  const char *seed = ft_environment("FLASHT_TEST_SEED");
  random_state = (seed ? (uint64_t)strtoull(seed, NULL, 10) << 32 : 0) + (uint64_t)index;
}

static int below(int limit) { return (int)(next_random(&random_state) % (uint64_t)limit); }

#define PICK(type, ...) ((type[]){__VA_ARGS__})[below(sizeof((type[]){__VA_ARGS__}) / sizeof(type))]

typedef struct {
  flasht_problem problem;
  int block_m, block_n;
  bool ragged;
  char schedule[256];
} kernel_choice;

#define MAYBE_SET(end, name, ...) \
  if (below(2)) (end) += sprintf(end, " %s=%s", name, PICK(const char *, __VA_ARGS__))

static void draw_hopper_fields(char *end) {
  MAYBE_SET(end, "max", "running", "lazy", "frozen");
  MAYBE_SET(end, "row_sum", "vector", "ones", "mma");
  MAYBE_SET(end, "stages", "1", "2", "3", "4");
  MAYBE_SET(end, "q_stages", "1", "2");
  MAYBE_SET(end, "turns", "off", "scores", "both");
  MAYBE_SET(end, "deal", "static", "dynamic");
}

static void draw_ampere_fields(char *end) {
  end = stpcpy(end, " family=ampere");
  MAYBE_SET(end, "max", "running", "lazy", "frozen", "surrogate");
  MAYBE_SET(end, "row_sum", "vector", "ones");
  MAYBE_SET(end, "stages", "1", "2");
  MAYBE_SET(end, "warp_rows", "16", "32");
  MAYBE_SET(end, "mma_k", "8", "16");
  MAYBE_SET(end, "copies", "async", "plain");
}

// Which features are on belongs to the kernel. Their values change with each problem.
static void draw_features(flasht_problem *problem) {
  if (below(2)) problem->window_left = 0;
  if (below(4) == 0) problem->window_right = 0;
  if (below(4) == 0) problem->chunk = 1;
  if (below(3) == 0) problem->softcap = 1;
  if (below(3) == 0) problem->alibi_slopes = &ANY_VALUES;
  if (below(3) == 0) problem->sinks = &ANY_VALUES;
}

static void draw_kernel(kernel_choice *choice, bool hopper) {
  flasht_problem *problem = &choice->problem;
  *problem = usual_problem(100, 100);
  problem->dtype = PICK(int, FLASHT_FP16, FLASHT_BF16);
  problem->causal = below(3);
  problem->head_dim = below(2) ? PICK(int, 64, 128, 192, 256) : 8 + 8 * below(32);
  problem->value_dim = below(3) ? problem->head_dim : 8 + 8 * below(32);
  if (below(2)) draw_features(problem);
  choice->ragged = below(3) == 0;
  choice->block_m = hopper ? 64 + 64 * below(4) : PICK(int, 16, 32, 48, 64, 96, 128);
  choice->block_n = 16 * (hopper ? PICK(int, 1, 2, 3, 4, 4, 5, 6, 8, 8, 11, 16) : PICK(int, 1, 2, 3, 4, 4, 8));
  char *end = choice->schedule;
  end += sprintf(end, "block_size=%dx%d", choice->block_m, choice->block_n);
  MAYBE_SET(end, "exp2_poly", "0", "0", "1", "4", "8");
  MAYBE_SET(end, "q_registers", "0", "16", "48", "64");
  (hopper ? draw_hopper_fields : draw_ampere_fields)(end);
  problem->schedule = choice->schedule;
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
  int64_t span = extent.columns;
  for (int i = 0; i < 3; i++) {
    const int axis = (first + direction * i) % 3;
    *strides[axis] = span + PICK(int, 0, 0, 8, 40);
    span = *strides[axis] * sizes[axis];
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

static void check_one_problem(const kernel_choice *choice) {
  flasht_problem problem = choice->problem;
  problem.device = below(ft_cuda.device_count > 1 && on_emulator() ? ft_cuda.device_count : 1);
  problem.batch = 1 + below(2);
  problem.kv_heads = 1 + below(2);
  problem.heads = problem.kv_heads * (1 + below(2));
  problem.q_length = draw_length(choice->block_m, 2);
  problem.kv_length = below(4) ? draw_length(choice->block_n, 4) : problem.q_length;
  if (problem.window_left >= 0) problem.window_left = draw_length(choice->block_n, 4);
  if (problem.window_right >= 0) problem.window_right = draw_length(choice->block_n, 1);
  if (problem.chunk > 0) problem.chunk = 1 + draw_length(choice->block_n, 4);
  if (problem.softcap > 0) problem.softcap = PICK(double, 0.5, 5, 50);
  if (problem.window_left >= 0 && below(2)) problem.kv_length += 3 * choice->block_n + choice->block_m;
  problem.alibi_batch_stride = below(2) * problem.heads;
  if (below(4) == 0) problem.scale = PICK(double, 1, 0.01, -0.2);
  sequence_lengths queries, keys;
  if (choice->ragged) {
    problem.batch = 1 + below(MOST_SEQUENCES);
    problem.total_q = draw_sequences(problem.batch, choice->block_m, 1, &queries);
    problem.total_k = draw_sequences(problem.batch, choice->block_n, 3, &keys);
    problem.cu_seqlens_q = queries.offsets;
    problem.cu_seqlens_k = keys.offsets;
    problem.seqused_q = below(2) ? queries.used : NULL;
    problem.seqused_k = below(2) ? keys.used : NULL;
  }
  for (ft_tensor_id id = 0; id < FT_TENSOR_COUNT; id++) draw_strides(&problem, id);

  workload work = make_workload(problem, next_random(&random_state));
  if (below(3) == 0) scale_values(&work, FT_Q, 5);
  const int key_rows = (int)ft_extent_of(&problem, FT_K).rows;
  if (below(3) == 0 && key_rows > 0) boost_key(&work, below(key_rows), PICK(int, 15, 60, 200));
  if (below(4) == 0) work.problem.lse = NULL;
  run_and_check(&work, "random problem");
  free_workload(&work);
}

TEST(random_schedules_and_problems) {
  for (int index = 0; index < KERNELS; index++) {
    if (!is_my_part(index)) continue;
    reseed(index);
    kernel_choice choice;
    int attempts = 0;
    do {
      draw_kernel(&choice, open_architecture() == HOPPER && index / 8 % 2 == 0);
      assert_in_range(++attempts, 1, 200);
    } while (flasht_supported(&choice.problem) == FLASHT_ERROR_UNSUPPORTED);
    for (int i = 0; i < PROBLEMS_PER_KERNEL; i++) check_one_problem(&choice);
  }
}

TEST(every_head_dimension_by_default) {
  for (int index = 0; index < 32; index++) {
    if (!is_my_part(index)) continue;
    reseed(KERNELS + index);
    flasht_problem problem = usual_problem(257 + below(64), 257 + below(200));
    problem.dtype = PICK(int, FLASHT_FP16, FLASHT_BF16);
    problem.causal = below(3);
    problem.head_dim = 8 + 8 * (int64_t)index;
    problem.heads = 1;
    workload work = make_workload(problem, (uint64_t)index);
    run_and_check(&work, "default schedule");
    work.problem.schedule = "family=ampere";
    run_and_check(&work, "default schedule");
    free_workload(&work);
  }
}

int main(int count, char **arguments) {
  start_kernel_tests(count, arguments);
  require_architecture(FIRST_WITH_BF16, ANY_LATER);
  const struct CMUnitTest tests[] = {cmocka_unit_test(random_schedules_and_problems),
                                     cmocka_unit_test(every_head_dimension_by_default)};
  return cmocka_run_group_tests(tests, NULL, NULL);
}
