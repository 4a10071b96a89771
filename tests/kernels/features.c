// Windows, chunks, softcap, ALiBi and sinks, on inputs whose right result is known. properties.c mixes them at random.
#include <math.h>

#include "tests/support/kernel_test.h"

// With q = 0 and v[j] = j, a row's output is the middle of the keys that it sees, and its LSE the log of their number.
static workload make_counting_workload(flasht_problem problem) {
  workload work = make_workload(problem, 0);
  set_values(&work, FT_Q, EVERY, EVERY, 0);
  for (int key = 0; key < work.problem.kv_length; key++) set_values(&work, FT_V, key, EVERY, key);
  return work;
}

static void assert_outputs(flasht_problem problem, const double expected[]) {
  workload work = make_counting_workload(problem);
  run_and_check(&work, "counting");
  for (int row = 0; row < problem.q_length; row++) assert_float_equal(output_at(&work, row, 0), expected[row], 0);
  free_workload(&work);
}

TEST(windows_have_the_stated_width) {
  flasht_problem problem = usual_problem(4, 4);
  problem.window_left = 1;
  problem.window_right = 0;
  assert_outputs(problem, (double[]){0, 0.5, 1.5, 2.5});
  problem.window_right = 1;
  assert_outputs(problem, (double[]){0.5, 1, 2, 2.5});
  problem.window_left = problem.window_right = INT64_MAX;
  assert_outputs(problem, (double[]){1.5, 1.5, 1.5, 1.5});
  problem.window_left = 0;
  problem.kv_length = 6;
  problem.causal = FLASHT_CAUSAL_BOTTOM_RIGHT;
  assert_outputs(problem, (double[]){2, 3, 4, 5});
  problem.kv_length = 3;
  problem.causal = FLASHT_CAUSAL_TOP_LEFT;
  assert_outputs(problem, (double[]){0, 1, 2, 0});
}

TEST(chunks_follow_the_position) {
  flasht_problem problem = usual_problem(4, 7);
  problem.chunk = 2;
  assert_outputs(problem, (double[]){2.5, 4.5, 4.5, 6});
  problem.kv_length = 3;
  assert_outputs(problem, (double[]){0, 0.5, 0.5, 2});
}

TEST(a_left_window_with_no_causal_mask) {
  flasht_problem problem = usual_problem(300, 4096);
  problem.dtype = FLASHT_FP16;
  problem.heads = 4;
  problem.kv_heads = 2;
  problem.head_dim = 128;
  problem.window_left = 333;
  problem.value_dim = 8;
  workload work = make_workload(problem, 0);
  run_and_check(&work, "random");
  set_values(&work, FT_Q, EVERY, EVERY, 0);
  set_values(&work, FT_V, EVERY, EVERY, 0);
  set_values(&work, FT_V, 3463 + 200, EVERY, 1);
  run_and_check(&work, "one marked key");
  assert_true(output_at(&work, 200, 0) > 0 && output_at(&work, 201, 0) == 0);
  free_workload(&work);
}

TEST(maxima_on_both_sides_of_the_steady_tiles) {
  static const int KEYS[] = {310, 600, 990};
  flasht_problem problem = usual_problem(70, 1000);
  problem.causal = FLASHT_CAUSAL_BOTTOM_RIGHT;
  problem.window_left = 650;
  for (size_t i = 0; i < 2 * FT_COUNT(KEYS); i++) {
    workload work = make_workload(problem, i);
    boost_key(&work, KEYS[i / 2], i % 2 ? 200 : 30);
    run_and_check(&work, "boosted");
    free_workload(&work);
  }
}

TEST(softcap_saturates) {
  flasht_problem problem = usual_problem(257, 257);
  problem.causal = FLASHT_CAUSAL_BOTTOM_RIGHT;
  problem.head_dim = 256;
  problem.heads = 1;
  problem.softcap = 50;
  workload work = make_workload(problem, 0);
  scale_values(&work, FT_Q, 8);
  scale_values(&work, FT_K, 8);
  run_and_check(&work, "large scores");
  set_values(&work, FT_Q, EVERY, EVERY, 1e9);
  set_values(&work, FT_K, EVERY, EVERY, 1e9);
  run_and_check(&work, "huge scores");
  assert_float_equal(work.lse[99], 50 + logf(100), 0.01);
  free_workload(&work);
}

TEST(alibi_with_a_negative_slope_and_a_partial_tile) {
  flasht_problem problem = usual_problem(1025, 1025);
  problem.causal = FLASHT_CAUSAL_BOTTOM_RIGHT;
  problem.heads = 1;
  problem.alibi_slopes = ANY_VALUES;
  workload work = make_workload(problem, 0);
  work.alibi_slopes[0] = -1;
  run_and_check(&work, "slope -1");
  work.problem.scale = 0;
  run_and_check(&work, "the bias alone");
  assert_float_equal(work.lse[1024], 1024 - logf(1 - expf(-1)), 0.01);
  free_workload(&work);
}

TEST(sinks_join_the_denominator) {
  flasht_problem problem = usual_problem(300, 2);
  problem.causal = FLASHT_CAUSAL_BOTTOM_RIGHT;
  problem.heads = 4;
  problem.sinks = ANY_VALUES;
  workload work = make_counting_workload(problem);
  memcpy(work.sinks, (float[]){logf(2), -INFINITY, 1e4F, -1e4F}, 4 * sizeof(float));
  run_and_check(&work, "sinks");
  assert_true(output_at(&work, 299, 0) == 0.25 && output_at(&work, 0, 0) == 0);
  assert_float_equal(work.lse[299], logf(4), 1e-5);
  assert_float_equal(work.lse[0], logf(2), 1e-5);
  assert_true(work.lse[300] == -INFINITY);
  free_workload(&work);
}

int main(int count, char **arguments) {
  start_kernel_tests(count, arguments);
  require_architecture(FIRST_WITH_BF16, ANY_LATER);
  const struct CMUnitTest tests[] = {
      cmocka_unit_test(windows_have_the_stated_width),
      cmocka_unit_test(chunks_follow_the_position),
      cmocka_unit_test(a_left_window_with_no_causal_mask),
      cmocka_unit_test(maxima_on_both_sides_of_the_steady_tiles),
      cmocka_unit_test(softcap_saturates),
      cmocka_unit_test(alibi_with_a_negative_slope_and_a_partial_tile),
      cmocka_unit_test(sinks_join_the_denominator),
  };
  return cmocka_run_group_tests(tests, NULL, NULL);
}
