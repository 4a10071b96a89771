// What a call costs the host: the first one, and a warm one with and without the launch itself.
// The first call takes its kernel from wherever the environment leads: a pack, the disk cache or the JIT.
#include <stdio.h>

#include "check/gpu.h"
#include "check/workload.h"

enum { WARM_CALLS = 200 };  // few enough that the launch queue never fills

static int launch_nothing(const ft_launch_config *config, void *kernel, void **arguments, void **extra) {
  (void)config, (void)kernel, (void)arguments, (void)extra;
  return 0;
}

static bool time_warm_calls(const workload *work, const char *label, ft_error *error) {
  double best = 1;
  for (int round = 0; round < 10; round++) {
    const double start = seconds_now();
    for (int i = 0; i < WARM_CALLS; i++)
      if (!launch_workload(work, error)) return false;
    const double each = (seconds_now() - start) / WARM_CALLS;
    if (each < best) best = each;
    if (!await_gpu(error)) return false;
  }
  printf("warm call, %s: %.2f microseconds\n", label, 1e6 * best);
  return true;
}

static bool measure(workload *work, ft_error *error) {
  work->workspace_bytes = 1024;
  if (!ft_check_cuda(gpu.cuMemAlloc(&work->workspace, work->workspace_bytes), "allocate", error)) return false;
  flasht_kernel_info info = {.size = sizeof info};
  const double start = seconds_now();
  if (!launch_workload(work, error)) return false;
  const double first = seconds_now() - start;
  if (!check_status(flasht_prepare(&work->problem, &info), error)) return false;
  printf("first call, from %s: %.1f ms\n", info.origin, 1e3 * first);
  if (!run_workload(work, error) || !time_warm_calls(work, "with its launches", error)) return false;
  ft_cuda.cuLaunchKernelEx = launch_nothing;
  return time_warm_calls(work, "beyond the launches", error);
}

int main(void) {
  flasht_problem problem;
  flasht_problem_init(&problem);
  problem.dtype = FLASHT_BF16;
  problem.causal = FLASHT_CAUSAL_BOTTOM_RIGHT;
  problem.batch = 2;
  problem.heads = 16;
  problem.q_length = 1024;
  problem.head_dim = 128;
  workload work;
  ft_error error;
  const bool ok = create_workload(&problem, 0, &work, &error) && measure(&work, &error);
  if (!ok) fprintf(stderr, "%s\n", error.message);
  free_workload(&work);
  return !ok;
}
