#include <stdio.h>

#include "check/gradient_reference.h"
#include "check/reference.h"
#include "cli/commands.h"
#include "cli/setup.h"

static const double REFERENCE_BUDGET = 2e9;  // multiply-adds: a second or two
static const double TIMING_SECONDS = 0.01;

static bool prepare(const flasht_problem *problem, ft_error *error) {
  flasht_kernel_info info = {.size = sizeof info};
  const double start = seconds_now();
  if (!check_status(flasht_prepare(problem, &info), error)) return false;
  const double milliseconds = 1e3 * (seconds_now() - start);
  print_problem(problem, info.key, info.schedule);
  printf("from      %s, in %.1f ms\n", info.origin, milliseconds);
  return true;
}

// Counts only the scores that the causal mask, window and chunk keep.
static double operations(const workload *work) {
  double scores = 0;
  for (int64_t i = 0; i < work->problem.batch; i++) {
    const sequence_view sequence = view_sequence(work, i);
    for (int64_t row = 0; row < sequence.problem.q_length; row++) {
      const key_range keys = keys_seen(&sequence.problem, row);
      scores += (double)(keys.end - keys.first);
    }
  }
  return (work->problem.pass == FLASHT_BACKWARD ? 5 : 2) * scores *
         (double)((work->problem.head_dim + work->problem.value_dim) * work->problem.heads);
}

static bool time_calls(const workload *work, ft_error *error) {
  for (int calls = 1;; calls *= 2) {
    const double start = seconds_now();
    for (int i = 0; i < calls; i++)
      if (!launch_workload(work, error)) return false;
    if (!await_gpu(error)) return false;
    const double elapsed = seconds_now() - start;
    if (elapsed < TIMING_SECONDS) continue;
    printf("speed     %.4g TFLOP/s, %.4g ms a call\n", operations(work) * calls / elapsed / 1e12,
           1e3 * elapsed / calls);
    return true;
  }
}

static bool check_results(const workload *work, ft_error *error) {
  accuracy found;
  if (!check_accuracy(work, REFERENCE_BUDGET, &found, error))
    return FT_FAIL(error, error->kind, "WRONG RESULT: %s", error->message);
  printf("error     max %.3g (unfused attention: %.3g), relative RMS %.3g, LSE %.3g\n", found.max_error,
         found.baseline_error, found.rms_error, found.lse_error);
  printf("result    correct, against float64 on %zu of %zu rows\n", found.rows_checked, work->rows);
  return true;
}

// After the timing, since it thins d_out.
static bool check_backward(workload *work, ft_error *error) {
  gradient_accuracy found;
  thin_gradients(work, REFERENCE_BUDGET);
  if (!run_workload(work, error)) return false;
  if (!check_gradients(work, &found, error)) return FT_FAIL(error, error->kind, "WRONG RESULT: %s", error->message);
  printf("error     max in dQ %.3g, dK %.3g, dV %.3g (unfused attention: %.3g, %.3g, %.3g)\n", found.max_error[OF_Q],
         found.max_error[OF_K], found.max_error[OF_V], found.baseline_error[OF_Q], found.baseline_error[OF_K],
         found.baseline_error[OF_V]);
  printf("result    correct, against float64 with dO in %zu of %zu rows\n", found.rows_checked, work->rows);
  return true;
}

bool command_run(const options *given, ft_error *error) {
  flasht_problem problem;
  if (!problem_from_options(given, &problem, error)) return false;
  if (given->plan) return print_plan(given, &problem, error);
  if (!open_matching_gpu(given, error) || !prepare(&problem, error)) return false;
  workload work;
  const bool ok = create_workload(&problem, (uint64_t)given->seed, &work, error) && run_workload(&work, error) &&
                  time_calls(&work, error) &&
                  (problem.pass == FLASHT_BACKWARD ? check_backward(&work, error) : check_results(&work, error));
  free_workload(&work);
  return ok;
}
