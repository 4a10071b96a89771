// An architecture's own default schedules, on a sample of problems. The emulator runs this once for each.
#include "tests/support/kernel_test.h"

TEST(default_schedules) {
  static const int DIMS[][2] = {{64, 64}, {128, 128}, {256, 256}, {72, 40}};
  const int arch = open_architecture();
  for (int i = 0; i < (int)FT_COUNT(DIMS); i++) {
    flasht_problem problem = usual_problem(i == 3 ? 9 : 150, 215);
    problem.dtype = arch < 80 || (arch + i) % 2 ? FLASHT_FP16 : FLASHT_BF16;
    problem.causal = (arch / 2 + i) % 3;
    problem.kv_heads = 1;
    problem.head_dim = DIMS[i][0];
    problem.value_dim = DIMS[i][1];
    workload work = make_workload(problem, (uint64_t)i);
    run_and_check(&work, "plain");
    boost_key(&work, 3, 200);
    run_and_check(&work, "falling back");
    free_workload(&work);
  }
}

TEST(other_kernels) {
  static const int32_t LENGTHS[] = {150};
  const int arch = open_architecture();
  flasht_problem problem = usual_problem(70, 215);
  problem.dtype = arch < 80 || arch % 2 ? FLASHT_FP16 : FLASHT_BF16;
  problem.causal = arch % 3;
  problem.head_dim = INT64_C(64) << arch % 11 % 3;
  problem.kv_heads = 1;
  flasht_problem problems[2] = {problem, problem};
  problems[0].pass = FLASHT_BACKWARD;
  problems[1].cache_seqlens = LENGTHS;
  problems[1].page_table = problems[1].mask.data = ANY_VALUES;
  problems[1].kv_dtype = arch % 3 ? FLASHT_E4M3 : 0;  // chips before sm_89 convert it in software
  problems[1].page_size = problems[1].cache_entries = 16;
  problems[1].q_length = problems[1].new_length = problems[1].splits = 2;
  for (size_t i = 0; i < FT_COUNT(problems); i++) {
    workload work = make_workload(problems[i], i);
    run_and_check(&work, i ? "decode" : "backward");
    free_workload(&work);
  }
}

int main(int count, char **arguments) {
  start_kernel_tests(count, arguments);
  const struct CMUnitTest tests[] = {cmocka_unit_test(default_schedules), cmocka_unit_test(other_kernels)};
  return cmocka_run_group_tests(tests, NULL, NULL);
}
