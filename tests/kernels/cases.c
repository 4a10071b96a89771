// Small inputs of the kinds that have broken other attention libraries, with their right results.
#include <math.h>
#include <stdio.h>

#include "tests/support/kernel_test.h"

static void check_random(flasht_problem problem, const char *label) {
  workload work = make_workload(problem, 1);
  run_and_check(&work, label);
  free_workload(&work);
}

TEST(huge_finite_logits) {
  workload work = make_workload(usual_problem(1, 1), 0);
  for (ft_tensor_id id = FT_Q; id <= FT_V; id++) set_values(&work, id, EVERY, EVERY, 133120);
  for (int negated = 0; negated < 2; negated++) {
    run_and_check(&work, "huge");
    assert_true(output_at(&work, 0, 63) == 133120);
    scale_values(&work, FT_K, -1);
  }
  free_workload(&work);
}

TEST(finite_stand_in_for_minus_infinity) {
  flasht_problem problem = usual_problem(1, 4);
  problem.head_dim = 128;
  workload work = make_workload(problem, 0);
  set_values(&work, FT_Q, EVERY, EVERY, 32);
  set_values(&work, FT_K, EVERY, EVERY, -32);
  for (int key = 0; key < 4; key++) set_values(&work, FT_V, key, EVERY, key);
  run_and_check(&work, "very negative");
  assert_true(output_at(&work, 0, 0) == 1.5);
  assert_float_equal(work.lse[0], -11583.85, 0.01);
  free_workload(&work);
}

TEST(rows_without_keys) {
  static const int LENGTHS[][2] = {{5, 2}, {5, 0}, {700, 130}, {300, 0}};
  for (size_t i = 0; i < FT_COUNT(LENGTHS); i++) {
    flasht_problem problem = usual_problem(LENGTHS[i][0], LENGTHS[i][1]);
    problem.causal = FLASHT_CAUSAL_BOTTOM_RIGHT;
    workload work = make_workload(problem, i);
    run_and_check(&work, "no keys");
    for (int row = 0; row < LENGTHS[i][0] - LENGTHS[i][1]; row++)
      assert_true(output_at(&work, row, 7) == 0 && work.lse[row] == -INFINITY);
    free_workload(&work);
  }
  check_random(usual_problem(70, 0), "no keys, no mask");
}

TEST(causal_alignments) {
  static const double MEANS[][2] = {[FLASHT_CAUSAL_BOTTOM_RIGHT] = {1, 1.5}, [FLASHT_CAUSAL_TOP_LEFT] = {0, 0.5}};
  for (int causal = FLASHT_CAUSAL_BOTTOM_RIGHT; causal <= FLASHT_CAUSAL_TOP_LEFT; causal++) {
    flasht_problem problem = usual_problem(2, 4);
    problem.causal = causal;
    workload work = make_workload(problem, 0);
    set_values(&work, FT_Q, EVERY, EVERY, 0);
    for (int key = 0; key < 4; key++) set_values(&work, FT_V, key, EVERY, key);
    run_and_check(&work, "alignment");
    assert_true(output_at(&work, 0, 0) == MEANS[causal][0] && output_at(&work, 1, 0) == MEANS[causal][1]);
    free_workload(&work);
  }
}

TEST(grouped_heads) {
  static const int HEADS[] = {6, 14, 32}, Q_LENGTHS[] = {1, 130};
  for (size_t i = 0; i < FT_COUNT(HEADS) * FT_COUNT(Q_LENGTHS); i++) {
    flasht_problem problem = usual_problem(Q_LENGTHS[i % 2], 130);
    problem.causal = FLASHT_CAUSAL_BOTTOM_RIGHT;
    problem.heads = HEADS[i / 2];
    problem.kv_heads = 2;
    check_random(problem, "grouped heads");
  }
}

TEST(zero_strides_then_dense) {
  flasht_problem problem = usual_problem(130, 130);
  problem.batch = 3;
  flasht_problem shared = problem;
  shared.q.batch_stride = shared.k.batch_stride = shared.v.batch_stride = 0;
  check_random(shared, "batch stride 0");
  check_random(problem, "dense");
  shared = problem;
  shared.k.head_stride = shared.v.head_stride = shared.q.row_stride = 0;
  check_random(shared, "head and row strides 0");
}

// The causal order groups heads by what fits in L2: here 9 heads make groups of 1, 4 and 4.
TEST(several_groups_of_heads) {
  flasht_problem problem = usual_problem(300, 1000);
  problem.causal = FLASHT_CAUSAL_TOP_LEFT;
  problem.batch = problem.heads = 3;
  problem.schedule = usual_schedule_and("l2_mib=1");
  check_random(problem, "groups");
}

TEST(batch_past_the_grid_limits) {
  if (on_emulator()) skip();  // it would take minutes
  flasht_problem problem = usual_problem(4, 4);
  problem.batch = 65536;
  problem.heads = 1;
  check_random(problem, "batch 65,536");
}

TEST(long_rows) {
  for (int dtype = FLASHT_FP16; dtype <= FLASHT_BF16; dtype++) {
    flasht_problem problem = usual_problem(3, 131072 + 5);
    problem.dtype = dtype;
    problem.heads = 1;
    workload work = make_workload(problem, 2);
    set_values(&work, FT_V, EVERY, 0, 3);  // a mean far from 0 shows what the accumulators lose
    run_and_check(&work, "long rows");
    free_workload(&work);
  }
}

// Some blocks fall back and others do not, in whatever order the CTAs take them.
TEST(results_repeat_bit_for_bit) {
  flasht_problem problem = usual_problem(on_emulator() ? 600 : 4000, FLASHT_AUTO);
  problem.causal = FLASHT_CAUSAL_BOTTOM_RIGHT;
  problem.heads = on_emulator() ? 2 : 16;
  workload work = make_workload(problem, 3);
  boost_key(&work, 3, 200);
  for (int row = 0; row < problem.q_length; row++)
    if (row % 700 != 300) set_values(&work, FT_Q, row, 0, 0);
  run_and_check(&work, "first");
  const size_t bytes = work.elements[FT_OUT] * sizeof(uint16_t);
  uint16_t *first = memcpy(test_malloc(bytes), work.host[FT_OUT], bytes);
  ft_error error;
  for (int repeat = 0; repeat < (on_emulator() ? 4 : 20); repeat++) {
    ASSERT_OK(run_workload(&work, &error));
    assert_int_equal(memcmp(first, work.host[FT_OUT], bytes), 0);
  }
  test_free(first);
  free_workload(&work);
}

// Each head is one block, so one head more than there are SMs leaves a last wave of one.
TEST(blocks_of_a_short_last_wave_are_halved) {
  if (open_architecture() != HOPPER) skip();
  static const char *const SCHEDULES[] = {"family=hopper block_m=128", "family=hopper block_m=192"};
  ft_error error;
  for (size_t i = 0; i < FT_COUNT(SCHEDULES); i++) {
    flasht_problem problem = usual_problem(125 + 64 * (int64_t)i, 300);
    problem.schedule = SCHEDULES[i];
    problem.heads = open_gpu(FLASHT_AUTO, &error)->sm_count + 1;
    workload work = make_workload(problem, i);
    run_and_check(&work, SCHEDULES[i]);
    free_workload(&work);
  }
}

// The counter that a call leaves behind must not pass for a number that a larger call could draw.
TEST(a_workspace_serves_a_larger_call_as_it_was_left) {
  if (open_architecture() != HOPPER) skip();
  flasht_problem problem = usual_problem(40, 40);
  problem.schedule = "family=hopper";
  problem.causal = FLASHT_CAUSAL_BOTTOM_RIGHT;
  problem.batch = on_emulator() ? 8 : 400;
  workload work = make_workload(problem, 0);
  run_and_check(&work, "poisoned");
  flasht_problem smaller = work.problem;
  smaller.batch /= 2;
  ft_error error;
  for (int repeat = 0; repeat < 4; repeat++) {
    assert_int_equal(flasht_forward(&smaller, work.workspace, work.workspace_bytes, NULL), FLASHT_OK);
    clear_output(&work);
    ASSERT_OK(launch_workload(&work, &error));
    check_output(&work);
  }
  uint64_t counter;
  assert_int_equal(gpu.cuMemcpyDtoH(&counter, work.workspace, sizeof counter), 0);
  assert_int_equal(counter, 0);
  free_workload(&work);
}

int main(int count, char **arguments) {
  start_kernel_tests(count, arguments);
  require_architecture(FIRST_WITH_BF16, ANY_LATER);
  const struct CMUnitTest tests[] = {
      cmocka_unit_test(huge_finite_logits),
      cmocka_unit_test(finite_stand_in_for_minus_infinity),
      cmocka_unit_test(rows_without_keys),
      cmocka_unit_test(causal_alignments),
      cmocka_unit_test(grouped_heads),
      cmocka_unit_test(zero_strides_then_dense),
      cmocka_unit_test(several_groups_of_heads),
      cmocka_unit_test(batch_past_the_grid_limits),
      cmocka_unit_test(long_rows),
      cmocka_unit_test(results_repeat_bit_for_bit),
      cmocka_unit_test(blocks_of_a_short_last_wave_are_halved),
      cmocka_unit_test(a_workspace_serves_a_larger_call_as_it_was_left),
  };
  return cmocka_run_group_tests(tests, NULL, NULL);
}
