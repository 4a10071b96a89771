// Uneven batches, which the device divides. FLASHT_EMULATOR_SMS gives their plans more cuts.
#include <math.h>

#include "tests/support/random_problem.h"

static ft_error error;

enum { CAPACITY = 2304, MOST_SEQUENCES = 600 };

typedef struct {
  int32_t offsets[MOST_SEQUENCES + 1], lengths[MOST_SEQUENCES];
  int batch;
} step;

static void add(step *requests, int count, int32_t tokens, int32_t length) {
  for (int i = 0; i < count; i++, requests->batch++) {
    requests->offsets[requests->batch + 1] = requests->offsets[requests->batch] + tokens;
    requests->lengths[requests->batch] = length;
  }
}

// Three rows follow the last sequence.
static flasht_problem problem_of(const step *requests, int64_t capacity) {
  flasht_problem problem = usual_problem(1, capacity);
  problem.batch = requests->batch;
  problem.heads = 4;
  problem.kv_heads = 2;
  problem.causal = FLASHT_CAUSAL_BOTTOM_RIGHT;
  problem.cu_seqlens_q = requests->offsets;
  problem.total_q = requests->offsets[requests->batch] + 3;
  problem.cache_seqlens = requests->lengths;
  problem.page_table = ANY_VALUES;
  problem.page_size = 16;
  problem.cache_entries = requests->batch * ft_divide_up(capacity, 16);
  return problem;
}

static void check_both_ways(flasht_problem problem, const char *label) {
  for (int shared = 0; shared < 2; shared++) {
    problem.plan = shared ? ANY_VALUES : NULL;
    workload work = make_workload(problem, 0);
    run_and_check(&work, label);
    free_workload(&work);
  }
}

static step uneven_step(void) {
  step requests = {0};
  add(&requests, 2, 1, 70), add(&requests, 1, 0, 0), add(&requests, 1, 2, 2300), add(&requests, 1, 1, 0);
  add(&requests, 1, 1, 900), add(&requests, 2, 0, 0);
  return requests;
}

TEST(one_long_request_among_short_ones) {
  const step requests = uneven_step();
  check_both_ways(problem_of(&requests, CAPACITY), "uneven");
}

TEST(prompts_beside_decoding) {
  step requests = {0};
  add(&requests, 1, 1, 2000), add(&requests, 1, 200, 200), add(&requests, 1, 1, 300), add(&requests, 1, 70, 1500);
  flasht_problem problem = problem_of(&requests, CAPACITY);
  problem.q_length = 200;
  problem.cu_seqlens_k = problem.cu_seqlens_q, problem.total_k = problem.total_q;
  problem.sinks = problem.rotary_cos = problem.rotary_sin = ANY_VALUES;
  flasht_kernel_info info = {.size = sizeof info};
  ASSERT_OK(check_status(flasht_prepare(&problem, &info), &error));
  ASSERT_CONTAINS(info.key, "shape=mixed");
  check_both_ways(problem, "mixed");
}

TEST(a_piece_whose_frozen_maximum_fails_is_done_again) {
  step requests = {0};
  add(&requests, 1, 70, 2300), add(&requests, 1, 1, 100);
  flasht_problem problem = problem_of(&requests, CAPACITY);
  problem.q_length = 70;
  problem.heads = problem.kv_heads = 1;
  workload work = make_workload(problem, 0);
  const sequence_view sequence = view_sequence(&work, 0);
  set_values(&work, FT_Q, EVERY, 0, 8);
  for (int key = 3; key < 2300; key += 1300)
    write_number(&work, 0, work.host[FT_K] + key_offset(&work, FT_K, &sequence, 0, key), 0, 200);
  run_and_check(&work, "late maxima");
  free_workload(&work);
}

// Their blocks lie side by side in lanes, of which the last may be empty.
TEST(many_heads_on_one) {
  for (int heads = 128; heads <= 480; heads += 352) {
    step requests = {0};
    add(&requests, 1, 1, 1700), add(&requests, 1, 1, 500);
    flasht_problem problem = problem_of(&requests, CAPACITY);
    problem.heads = heads, problem.kv_heads = 1;
    check_both_ways(problem, "lanes");
  }
}

TEST(more_sequences_than_the_planner_has_threads) {
  step requests = {0};
  for (int i = 0; i < MOST_SEQUENCES; i++) add(&requests, 1, i % 7 == 0, i == 301 ? 700 : i % 5);
  flasht_problem problem = problem_of(&requests, 704);
  problem.heads = problem.kv_heads = 1;
  problem.plan = ANY_VALUES;
  workload work = make_workload(problem, 0);
  run_and_check(&work, "600 sequences");
  free_workload(&work);
}

TEST(dense_queries_with_and_without_pages) {
  const step requests = uneven_step();
  flasht_problem problem = problem_of(&requests, CAPACITY);
  problem.cu_seqlens_q = NULL;
  problem.q_length = 2;
  check_both_ways(problem, "pages");
  problem.page_table = NULL, problem.page_size = 0, problem.cache_entries = FLASHT_AUTO;
  problem.mask = (flasht_tensor){ANY_VALUES, FLASHT_AUTO, FLASHT_AUTO, 0};
  problem.value_dim = 264;
  check_both_ways(problem, "no pages");
}

TEST(random_steps_under_a_window) {
  for (int index = 0; index < 12; index++) {
    reseed(index);
    step requests = {0};
    for (int i = 1 + below(6); i > 0; i--)
      add(&requests, 1, PICK(int, 0, 1, 1, 1, 4, 33, 90), below(3) ? below(CAPACITY) : below(100));
    flasht_problem problem = problem_of(&requests, CAPACITY);
    problem.window_left = PICK(int, 50, 700, 9999);
    problem.sm_margin = below(3);
    problem.plan = below(2) ? ANY_VALUES : NULL;
    workload work = make_workload(problem, (uint64_t)index);
    run_and_check(&work, "random step");
    free_workload(&work);
  }
}

static size_t count_nans(const workload *work, int64_t first_row, int64_t end_row) {
  size_t count = 0;
  for (int64_t row = first_row; row < end_row; row++) count += isnan(output_at(work, row, 5)) != 0;
  return count;
}

TEST(a_mistake_spoils_only_its_own_pieces) {
  for (int shared = 0; shared < 2; shared++) {
    const step requests = uneven_step();
    flasht_problem problem = problem_of(&requests, CAPACITY);
    problem.plan = shared ? ANY_VALUES : NULL;
    workload work = make_workload(problem, 0);
    work.page_table[3 * work.problem.page_table_stride + 100] = -1;
    ASSERT_OK(run_workload(&work, &error));
    assert_int_equal(take_mistakes(), 1 << FLASHT_BAD_PAGE);
    assert_int_equal(count_nans(&work, 2, 4), 2);
    assert_int_equal(count_nans(&work, 0, work.problem.total_q), 2);
    free_workload(&work);
  }
}

static void assert_stale(workload *work) {
  work->keeps_plan = true;
  ASSERT_OK(run_workload(work, &error));
  assert_true(take_mistakes() & 1 << FLASHT_STALE_PLAN);
  assert_int_equal(count_nans(work, 0, work->problem.total_q), work->problem.total_q);
  work->keeps_plan = false;
  run_and_check(work, "planned again");
}

TEST(a_stale_plan_gives_nan) {
  const step requests = uneven_step();
  flasht_problem problem = problem_of(&requests, CAPACITY);
  problem.plan = ANY_VALUES;
  workload work = make_workload(problem, 0);
  run_and_check(&work, "fresh");
  work.keeps_plan = true;
  scale_values(&work, FT_Q, -1);
  run_and_check(&work, "the next layer");
  work.cache_seqlens[5]--;
  assert_stale(&work);
  work.offsets[0][1] = 0;
  assert_stale(&work);
  work.problem.heads = 2;
  work.rows /= 2;
  assert_stale(&work);
  free_workload(&work);
}

// The emulator and memcheck see any access outside the buffers, and the emulator any hang.
TEST(a_plan_that_was_never_made_stays_in_bounds) {
  const step requests = uneven_step();
  flasht_problem problem = problem_of(&requests, CAPACITY);
  problem.plan = ANY_VALUES;
  workload work = make_workload(problem, 0);
  run_and_check(&work, "fresh");
  uint32_t *words = test_malloc(work.problem.plan_bytes);
  for (int index = 0; index < 6; index++) {
    reseed(index);
    for (size_t i = 0; i < work.problem.plan_bytes / 4; i++)
      words[i] = index < 2 ? (uint32_t)-index : (uint32_t)PICK(int, 0, 0, below(4), below(9), below(1 << 16), -7);
    assert_int_equal(gpu.cuMemcpyHtoD(work.problem.plan, words, work.problem.plan_bytes), 0);
    assert_stale(&work);
  }
  test_free(words);
  free_workload(&work);
}

TEST(plans_that_the_host_can_refuse) {
  const step requests = uneven_step();
  flasht_problem problem = problem_of(&requests, CAPACITY);
  assert_int_equal(flasht_plan(&problem, NULL), FLASHT_ERROR_INVALID);
  problem.plan = ANY_VALUES;
  workload work = make_workload(problem, 0);
  run_and_check(&work, "fresh");
  problem = work.problem;
  problem.plan_bytes--;
  assert_int_equal(flasht_plan(&problem, NULL), FLASHT_ERROR_INVALID);
  ASSERT_CONTAINS(flasht_last_error(), "the plan has");
  problem.plan = work.workspace, problem.plan_bytes++;
  assert_int_equal(flasht_forward(&problem, work.workspace, work.workspace_bytes, NULL), FLASHT_ERROR_INVALID);
  ASSERT_CONTAINS(flasht_last_error(), "lies in the workspace");
  free_workload(&work);
}

TEST(the_bound_serves_every_smaller_call) {
  const step requests = uneven_step();
  flasht_problem largest = problem_of(&requests, 9000);
  largest.batch = 256, largest.total_q = 8192;
  flasht_kernel_info bound = {.size = sizeof bound}, info = bound;
  ASSERT_OK(check_status(flasht_prepare_up_to(&largest, &bound), &error));
  assert_in_range(bound.workspace_bytes, 1, 64 << 20);
  for (int index = 0; index < 2000; index++) {
    reseed(index);
    flasht_problem problem = largest;
    problem.batch = 1 + below(1 << below(9));
    problem.total_q = 1 + below(1 << below(14));
    problem.q_length = 1 + below((int)problem.total_q);
    problem.kv_length = 1 + below(9000);
    problem.sm_margin = below(2) ? below(100) : 0;
    problem.plan = below(2) ? ANY_VALUES : NULL;
    ASSERT_OK(check_status(flasht_prepare(&problem, &info), &error));
    assert_true(info.workspace_bytes <= bound.workspace_bytes && info.plan_bytes <= bound.plan_bytes);
  }
}

// From the cuts, as templates/forward/line/line.cu stores them. It counts keys, and 128 more for each piece.
static double busiest_over_even_share(const step *requests, int64_t kv_heads) {
  flasht_problem problem = problem_of(requests, 1 << 17);
  problem.kv_heads = kv_heads, problem.heads = 4 * kv_heads;
  problem.page_size = 1 << 17, problem.cache_entries = 1;
  problem.k.row_stride = problem.v.row_stride = 0;
  problem.page_table = (int32_t[MOST_SEQUENCES]){0};
  flasht_kernel_info info = {.size = sizeof info};
  ASSERT_OK(check_status(flasht_prepare(&problem, &info), &error));
  const void **const arrays[] = {(const void **)&problem.page_table, (const void **)&problem.cache_seqlens,
                                 (const void **)&problem.cu_seqlens_q};
  for (size_t i = 0; i < FT_COUNT(arrays); i++) {
    void *copy = NULL;
    const size_t bytes = 4 * (size_t)(requests->batch + (i == 2));
    assert_true(gpu.cuMemAlloc(&copy, bytes) == 0 && gpu.cuMemcpyHtoD(copy, *arrays[i], bytes) == 0);
    *arrays[i] = copy;
  }
  problem.plan_bytes = info.plan_bytes;
  uint32_t(*words)[4] = test_malloc(info.plan_bytes);
  assert_int_equal(gpu.cuMemAlloc(&problem.plan, info.plan_bytes), 0);
  ASSERT_OK(check_status(flasht_plan(&problem, NULL), &error) && await_gpu(&error));
  assert_int_equal(gpu.cuMemcpyDtoH(words, problem.plan, info.plan_bytes), 0);

  const int header = (40 + 8 * requests->batch + 15) / 16, lanes = (int)words[header][0];
  const int runs = (int)words[header][1] / lanes;
  double places[1024], busiest = 0;
  assert_in_range(runs * lanes, ft_at_most(open_gpu(FLASHT_AUTO, &error)->sm_count, 512) * 15 / 16, 512);
  for (int i = 0; i <= runs; i++) {
    const uint32_t *cut = words[header + 1 + i];
    const double length = requests->lengths[cut[0]];
    places[i] = cut[1] * (length + 128) + (cut[2] ? 128 + cut[2] * length / 65536 : 0);
    for (uint32_t before = 0; before < cut[0]; before++)
      places[i] += (double)kv_heads / lanes * (requests->lengths[before] + 128);
    if (i > 0) busiest = fmax(busiest, places[i] - places[i - 1] + (words[header + i][2] ? 128 : 0));
  }
  test_free(words);
  gpu.cuMemFree(problem.plan);
  for (size_t i = 0; i < FT_COUNT(arrays); i++) gpu.cuMemFree((void *)*arrays[i]);
  return busiest * runs / places[runs];
}

TEST(runs_are_even) {
  step one_long = {0}, all_long = {0}, spread = {0};
  add(&one_long, 31, 1, 1024), add(&one_long, 1, 1, 1 << 17);
  add(&all_long, 17, 1, 1 << 15);
  reseed(0);
  for (int i = 0; i < 128; i++) add(&spread, 1, 1, 200 + below(1 << (9 + below(8))));
  assert_true(busiest_over_even_share(&one_long, 8) < 1.08);
  assert_true(busiest_over_even_share(&all_long, 8) < 1.02);
  assert_true(busiest_over_even_share(&spread, 1) < 1.12);
}

int main(int count, char **arguments) {
  start_kernel_tests(count, arguments);
  require_architecture(FIRST_WITH_BF16, ANY_LATER);
  const struct CMUnitTest tests[] = {
      cmocka_unit_test(one_long_request_among_short_ones),
      cmocka_unit_test(prompts_beside_decoding),
      cmocka_unit_test(a_piece_whose_frozen_maximum_fails_is_done_again),
      cmocka_unit_test(many_heads_on_one),
      cmocka_unit_test(more_sequences_than_the_planner_has_threads),
      cmocka_unit_test(dense_queries_with_and_without_pages),
      cmocka_unit_test(random_steps_under_a_window),
      cmocka_unit_test(a_mistake_spoils_only_its_own_pieces),
      cmocka_unit_test(a_stale_plan_gives_nan),
      cmocka_unit_test(a_plan_that_was_never_made_stays_in_bounds),
      cmocka_unit_test(plans_that_the_host_can_refuse),
      cmocka_unit_test(the_bound_serves_every_smaller_call),
      cmocka_unit_test(runs_are_even),
  };
  return cmocka_run_group_tests(tests, NULL, NULL);
}
