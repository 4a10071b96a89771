// FlashAttention-T's TF32 arithmetic. It is outside the accuracy rule, so it is held to what cutting a score to
// 10 mantissa bits must cost: an error in each logit of up to 2^-10 of its size.
#include <stdio.h>

#include "tests/support/kernel_test.h"

static const char *const SCHEDULES[] = {
    "softmax=paper",
    "softmax=paper tensor_share=1",
    "softmax=paper tensor_share=8 warp_rows=16",
    "softmax=paper tensor_share=4 split=vertical",
    "softmax=paper tensor_share=6 split=vertical exp2_poly=2",
    "tensor_share=3 max=surrogate row_sum=ones",
    "tensor_share=4 max=running row_sum=vector",
    "tensor_share=4 max=lazy row_sum=tf32",
    "tensor_share=5 max=frozen row_sum=tf32",
};

// `logit` is about the size of the scores that carry the weight.
static void check_within(workload *work, double logit, const char *label) {
  ft_error error;
  accuracy found;
  ASSERT_OK(run_workload(work, &error));
  check_accuracy(work, 1e9, &found, &error);
  const double rounding = half_spacing(work->problem.dtype, 1) / 2, allowed = rounding + logit * 0x1p-10;
  if (found.rows_checked == 0 || !(found.rms_error <= allowed) || !(found.lse_error <= 2 * allowed))
    FAIL("%s, %s, dtype %d: RMS error %g and LSE error %g, with %g allowed", label, work->problem.schedule,
         work->problem.dtype, found.rms_error, found.lse_error, allowed);
  free_workload(work);
}

static void check_schedule(flasht_problem problem) {
  workload work = make_workload(problem, 0);
  check_within(&work, 2, "plain");

  work = make_workload(problem, 1);
  scale_values(&work, FT_Q, 6);
  check_within(&work, 20, "peaked");

  // Under a surrogate maximum this row underflows, and only the exact fallback can bring it back.
  work = make_workload(problem, 2);
  set_values(&work, FT_Q, EVERY, 0, 0);
  set_values(&work, FT_Q, 5, 0, 1 / work.problem.scale);
  set_values(&work, FT_K, EVERY, 0, -100);
  check_within(&work, 100, "one row far below");

  work = make_workload(problem, 3);
  boost_key(&work, 3, 200);
  check_within(&work, 200, "late maximum");

  // Rescaling cuts the output again each time, so it must happen only when the maximum moves.
  problem.q_length = 16;
  problem.heads = 1;
  problem.kv_length = 16384;
  problem.causal = FLASHT_CAUSAL_NONE;
  work = make_workload(problem, 4);
  set_values(&work, FT_V, EVERY, EVERY, 3);
  check_within(&work, 3, "long rows");
}

TEST(errors_stay_within_what_tf32_explains) {
  for (int index = 0; index < 2 * (int)FT_COUNT(SCHEDULES); index++) {
    if (!is_my_part(index)) continue;
    char schedule[128];
    snprintf(schedule, sizeof schedule, "family=ampere block_size=64x64 %s", SCHEDULES[index / 2]);
    flasht_problem problem = usual_problem(40, 700);
    problem.dtype = index % 2 ? FLASHT_FP16 : FLASHT_BF16;
    problem.causal = index / 2 % 4 == 3 ? FLASHT_CAUSAL_BOTTOM_RIGHT : FLASHT_CAUSAL_NONE;
    problem.schedule = schedule;
    check_schedule(problem);
  }
}

int main(int count, char **arguments) {
  start_kernel_tests(count, arguments);
  require_architecture(FIRST_WITH_BF16, ANY_LATER);
  const struct CMUnitTest tests[] = {cmocka_unit_test(errors_stay_within_what_tf32_explains)};
  return cmocka_run_group_tests(tests, NULL, NULL);
}
