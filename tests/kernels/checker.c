// The other tests lean on check_accuracy, so it must notice each way of being wrong.
#include "tests/support/kernel_test.h"

TEST(wrong_results_are_noticed) {
  flasht_problem problem = usual_problem(100, 100);
  problem.out.head_stride = 72;
  problem.out.row_stride = 144;
  workload work = make_workload(problem, 0);
  run_and_check(&work, "right");
  ft_error error;
  accuracy found;
  uint16_t *value = workload_row(&work, FT_OUT, 0, 1, 50);
  const uint16_t right = *value;

  *value = half_encode(FLASHT_BF16, half_decode(FLASHT_BF16, right) + 0.03);
  ASSERT_REFUSED(check_accuracy(&work, 1e9, &found, &error), FT_INVALID, "head 1, row 50 is off by");
  *value = HALF_NAN;
  ASSERT_REFUSED(check_accuracy(&work, 0, &found, &error), FT_INVALID, "unwritten");
  *value = right;
  value[64] = 0;
  ASSERT_REFUSED(check_accuracy(&work, 0, &found, &error), FT_INVALID, "between the rows");
  value[64] = HALF_NAN;
  work.lse[7] += 0.02F;
  ASSERT_REFUSED(check_accuracy(&work, 1e9, &found, &error), FT_INVALID, "LSE of batch 0, head 0, row 7");
  free_workload(&work);
}

int main(int count, char **arguments) {
  start_kernel_tests(count, arguments);
  require_architecture(FIRST_WITH_BF16, ANY_LATER);
  const struct CMUnitTest tests[] = {cmocka_unit_test(wrong_results_are_noticed)};
  return cmocka_run_group_tests(tests, NULL, NULL);
}
