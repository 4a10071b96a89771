// Random schedules on random problems.
#include <stdio.h>

#include "tests/support/random_problem.h"

enum { KERNELS = 96, PROBLEMS_PER_KERNEL = 7 };

static void draw_hopper_fields(char *end) {
  MAYBE_SET(end, "max", "running", "lazy", "frozen");
  MAYBE_SET(end, "row_sum", "vector", "ones", "mma");
  MAYBE_SET(end, "stages", "1", "2", "3", "4");
  MAYBE_SET(end, "q_stages", "1", "2");
  MAYBE_SET(end, "turns", "off", "scores", "both");
  MAYBE_SET(end, "rounding", "after", "between");
  MAYBE_SET(end, "deal", "static", "dynamic");
}

static void draw_blackwell_fields(char *end) {
  end = stpcpy(end, " family=blackwell");
  MAYBE_SET(end, "max", "running", "lazy", "frozen");
  MAYBE_SET(end, "row_sum", "vector", "ones", "mma");
  MAYBE_SET(end, "stages", "1", "2", "3");
  MAYBE_SET(end, "q_stages", "1", "2");
  MAYBE_SET(end, "weights", "apart", "over_scores");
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

static void draw_kernel(kernel_choice *choice, bool hopper) {
  draw_key(choice);
  flasht_problem *problem = &choice->problem;
  if (below(12) == 0 && !on_blackwell())
    problem->head_dim = PICK(int, 320, 512, 576), problem->value_dim = PICK(int, 64, 264, 512);
  choice->cache = below(3) == 0;
  choice->paged = choice->cache && below(2);
  choice->block_m = hopper ? 64 + 64 * below(4) : PICK(int, 16, 32, 48, 64, 96, 128);
  choice->block_n = 16 * (hopper ? PICK(int, 1, 2, 3, 4, 4, 5, 6, 8, 8, 11, 16) : PICK(int, 1, 2, 3, 4, 4, 8));
  if (on_blackwell()) choice->block_m = PICK(int, 128, 256, 256), choice->block_n = 16 + 16 * below(8);
  char *end = choice->schedule;
  end += sprintf(end, "block_size=%dx%d", choice->block_m, choice->block_n);
  // Left to the shape class, one schedule would make several kernels.
  end = stpcpy(end, below(3) ? " decode=off" : " decode=on");
  MAYBE_SET(end, "exp2_poly", "0", "0", "1", "4", "8");
  if (!on_blackwell()) MAYBE_SET(end, "q_registers", "0", "16", "48", "64");
  (on_blackwell() ? draw_blackwell_fields : hopper ? draw_hopper_fields : draw_ampere_fields)(end);
  problem->schedule = choice->schedule;
}

static void check_one_problem(const kernel_choice *choice) {
  workload work = draw_workload(choice);
  if (below(4) == 0) work.problem.lse = NULL;
  run_and_check(&work, "random problem");
  free_workload(&work);
}

TEST(random_schedules_and_problems) {
  for (int index = 0; index < KERNELS / (on_blackwell() ? 3 : 1); index++) {
    if (!is_my_part(index)) continue;
    reseed(index);
    kernel_choice choice;
    int attempts = 0;
    do {
      draw_kernel(&choice, open_architecture() == HOPPER && index / 8 % 2 == 0);
      assert_in_range(++attempts, 1, 200);
    } while (!has_a_plan(&choice));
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
    if (!on_blackwell()) run_and_check(&work, "default schedule");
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
