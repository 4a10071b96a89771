// Calls that compute a share of a larger attention, in both passes.
#include "tests/support/kernel_test.h"

// On the diagonal, far to each side of it, and between the squares that dropout draws for.
static const flasht_origin ORIGINS[] = {{320, 256, 3, 2, 8},    {700, 0, 0, 0, 0},  {0, 700, 0, 0, 0},
                                        {333, 75, 1, 0, 2},     {41, 100, 0, 5, 7}, {999999000, 0, 0, 0, 0},
                                        {0, 999999000, 0, 0, 0}};

static void check_each_origin(flasht_problem problem) {
  for (size_t i = 0; i < FT_COUNT(ORIGINS); i++)
    for (problem.pass = FLASHT_FORWARD; problem.pass <= FLASHT_BACKWARD; problem.pass++) {
      problem.origin = ORIGINS[i];
      workload work = make_workload(problem, i);
      run_and_check(&work, "a share");
      free_workload(&work);
    }
}

static void a_window_with_alibi(void **state) {
  (void)state;
  flasht_problem problem = usual_problem(150, 270);
  problem.window_left = 500, problem.window_right = 20, problem.alibi_slopes = ANY_VALUES;
  check_each_origin(problem);
}

static void chunks_dropout_and_mods(void **state) {
  (void)state;
  flasht_problem problem = usual_problem(150, 270);
  problem.chunk = 410, problem.dropout = 0.3;
  problem.mask_mod.text = "(q_idx + 2 * kv_idx + b + h) % 7 > 0";
  problem.score_mod.text = "score + (q_idx - kv_idx) / 200 + (position - kv_idx) / 300 + position % 2 * (kv_idx % 2)";
  check_each_origin(problem);
}

static void mistakes_are_refused(void **state) {
  (void)state;
  static const int32_t OFFSETS[] = {0, 1};
  flasht_problem problem = usual_problem(1, 1);
  problem.origin.key = 5;
  assert_int_equal(flasht_supported(&problem), FLASHT_ERROR_INVALID);
  problem.origin.row = 0;
  assert_int_equal(flasht_supported(&problem), FLASHT_OK);
  problem = with_offsets(problem, 1, OFFSETS, OFFSETS);
  assert_int_equal(flasht_supported(&problem), FLASHT_ERROR_UNSUPPORTED);
  assert_int_equal(flasht_accumulate(&problem, NULL), FLASHT_ERROR_INVALID);
}

int main(int count, char **arguments) {
  start_kernel_tests(count, arguments);
  require_architecture(FIRST_WITH_BF16, ANY_LATER);
  const struct CMUnitTest tests[] = {cmocka_unit_test(a_window_with_alibi), cmocka_unit_test(chunks_dropout_and_mods),
                                     cmocka_unit_test(mistakes_are_refused)};
  return cmocka_run_group_tests(tests, NULL, NULL);
}
