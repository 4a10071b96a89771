// The backward pass, with random schedules on random problems.
#include <stdio.h>

#include "tests/support/random_problem.h"

enum { KERNELS = 32, PROBLEMS_PER_KERNEL = 5 };

static void draw_blackwell_schedule(kernel_choice *choice) {
  flasht_problem *problem = &choice->problem;
  problem->head_dim = 8 + (problem->head_dim - 8) % 192, problem->value_dim = 8 + (problem->value_dim - 8) % 128;
  choice->block_m = PICK(int, 64, 128), choice->block_n = 128;
  char *end = choice->schedule + sprintf(choice->schedule, "family=blackwell block_m=%d", choice->block_m);
  MAYBE_SET(end, "stages", "2", "3");
  MAYBE_SET(end, "d_out_stages", "1", "2");
  MAYBE_SET(end, "kv_stages", "1", "2");
  MAYBE_SET(end, "parts", "2", "3", "7");
}

static void draw_kernel(kernel_choice *choice, bool hopper) {
  draw_key(choice);
  flasht_problem *problem = &choice->problem;
  problem->pass = FLASHT_BACKWARD;
  problem->deterministic = below(3) == 0;
  problem->d_lse = below(3) ? NULL : ANY_VALUES;
  problem->d_sinks = problem->sinks ? ANY_VALUES : NULL;
  problem->d_bias.data = below(3) ? problem->bias.data : NULL;
  problem->schedule = choice->schedule;
  if (on_blackwell()) {
    draw_blackwell_schedule(choice);
    return;
  }
  choice->block_m = hopper ? PICK(int, 64, 64, 128) : PICK(int, 16, 32, 48, 64, 80, 128);
  choice->block_n = hopper ? 128 : PICK(int, 16, 32, 48, 64, 128);
  char *end = choice->schedule;
  end += sprintf(end, "block_size=%dx%d", choice->block_m, choice->block_n);
  MAYBE_SET(end, "stages", "1", "2");
  MAYBE_SET(end, "l2_mib", "1", "16");
  MAYBE_SET(end, "parts", "2", "3", "7");
  if (hopper) {
    MAYBE_SET(end, "sweeps", "1", "2");
    MAYBE_SET(end, "gradient_stages", "1", "2");
    MAYBE_SET(end, "piece_stages", "1", "2");
    MAYBE_SET(end, "kv_stages", "1", "2");
    return;
  }
  end = stpcpy(end, " family=ampere");
  MAYBE_SET(end, "slices", "1", "2", "3", "4");
  MAYBE_SET(end, "warp_keys", "16", "32");
  MAYBE_SET(end, "mma_k", "8", "16");
  MAYBE_SET(end, "copies", "async", "plain");
}

TEST(random_schedules_and_problems) {
  for (int index = 0; index < KERNELS / (on_blackwell() ? 2 : 1); index++) {
    if (!is_my_part(index)) continue;
    reseed(1000 + index);
    kernel_choice choice;
    int attempts = 0;
    do {
      draw_kernel(&choice, open_architecture() == HOPPER && index / 4 % 2 == 0);
      assert_in_range(++attempts, 1, 200);
    } while (flasht_supported(&choice.problem) == FLASHT_ERROR_UNSUPPORTED);
    for (int i = 0; i < PROBLEMS_PER_KERNEL; i++) {
      workload work = draw_workload(&choice);
      run_and_check(&work, "random problem");
      free_workload(&work);
    }
  }
}

int main(int count, char **arguments) {
  start_kernel_tests(count, arguments);
  require_architecture(FIRST_WITH_BF16, ANY_LATER);
  const struct CMUnitTest tests[] = {cmocka_unit_test(random_schedules_and_problems)};
  return cmocka_run_group_tests(tests, NULL, NULL);
}
