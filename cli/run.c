#include <inttypes.h>
#include <stdio.h>

#include "cli/commands.h"
#include "cli/gpu.h"
#include "cli/reference.h"

static const double REFERENCE_BUDGET = 2e9;  // multiply-adds: a second or two
static const double TIMING_SECONDS = 0.01;

static flasht_problem problem_of(const options *given) {
  const ft_key key = first_key(given);
  flasht_problem problem;
  flasht_problem_init(&problem);
  problem.dtype = key.dtype == FT_FP16 ? FLASHT_FP16 : FLASHT_BF16;
  if (key.causal) problem.causal = given->top_left ? FLASHT_CAUSAL_TOP_LEFT : FLASHT_CAUSAL_BOTTOM_RIGHT;
  problem.batch = given->batch;
  problem.heads = given->heads;
  problem.kv_heads = given->kv_heads;
  problem.q_length = given->q_length;
  problem.kv_length = given->kv_length;
  problem.head_dim = key.head_dim;
  problem.value_dim = key.value_dim;
  problem.scale = given->scale;
  problem.schedule = given->overrides.text;
  return problem;
}

static bool print_plan(const options *given, const flasht_problem *problem, ft_error *error) {
  options shaped = *given;
  shaped.shapes = (int_list){{ft_key_of(problem, 0).shape}, 1};
  return command_emit(&shaped, error);
}

static bool prepare(const options *given, const flasht_problem *problem, ft_error *error) {
  const ft_device *device = open_gpu(FLASHT_AUTO, error);
  if (!device) return false;
  if (given->archs.count && given->archs.values[0] != device->arch)
    return FT_FAIL(error, FT_UNSUPPORTED, "--arch is sm_%d, and the GPU is sm_%d", given->archs.values[0],
                   device->arch);
  flasht_kernel_info info = {.size = sizeof info};
  const double start = seconds_now();
  if (!check_status(flasht_prepare(problem, &info), error)) return false;
  const double milliseconds = 1e3 * (seconds_now() - start);
  printf("problem   batch %" PRId64 ", heads %" PRId64 " (%" PRId64 " for K and V), length %" PRId64 " x %" PRId64 "\n",
         problem->batch, problem->heads, problem->kv_heads, problem->q_length, problem->kv_length);
  printf("kernel    %s\nschedule  %s\nfrom      %s, in %.1f ms\n", info.key, info.schedule, info.origin, milliseconds);
  return true;
}

// Counts only the scores that the mask keeps.
static double operations(const flasht_problem *problem) {
  double scores = 0;
  for (int64_t row = 0; row < problem->q_length; row++) scores += (double)keys_seen(problem, row);
  return 2 * scores * (double)(problem->head_dim + problem->value_dim) * (double)(problem->batch * problem->heads);
}

static bool time_calls(const workload *work, ft_error *error) {
  for (int calls = 1;; calls *= 2) {
    const double start = seconds_now();
    for (int i = 0; i < calls; i++)
      if (!launch_workload(work, error)) return false;
    if (!await_gpu(error)) return false;
    const double elapsed = seconds_now() - start;
    if (elapsed < TIMING_SECONDS) continue;
    printf("speed     %.4g TFLOP/s, %.4g ms a call\n", operations(&work->problem) * calls / elapsed / 1e12,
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

bool command_run(const options *given, ft_error *error) {
  const flasht_problem asked = problem_of(given);
  flasht_problem problem;
  if (!ft_resolve_problem(&asked, &problem, error)) return false;
  if (given->plan) return print_plan(given, &problem, error);
  if (!prepare(given, &problem, error)) return false;
  workload work;
  const bool ok = create_workload(&problem, (uint64_t)given->seed, &work, error) && run_workload(&work, error) &&
                  time_calls(&work, error) && check_results(&work, error);
  free_workload(&work);
  return ok;
}
