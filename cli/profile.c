// Times the steady loop with in-kernel counters, with its softmax and without. docs/method.md defines the measure.
#include <stdio.h>

#include "check/workload.h"
#include "cli/commands.h"
#include "cli/setup.h"
#include "runtime/lookup.h"

enum { LAUNCHES = 4 };  // the first only warms up

// The start of the workspace of an instrumented kernel, as templates/forward/stopwatch.cu fills it.
typedef struct {
  uint64_t for_the_kernel[2];
  uint64_t cycles, iterations;
} counters;

static bool count_cycles(const ft_device *device, workload *work, ft_instrument instrument, double *per_iteration,
                         ft_error *error) {
  ft_key key = ft_key_of(&work->problem, device->arch);
  key.instrument = (int)instrument;
  const ft_kernel *kernel = ft_find_kernel(device, &key, work->problem.schedule, error);
  if (!kernel) return false;
  if (instrument == FT_TIMED) print_problem(&work->problem, kernel->key, kernel->schedule);
  work->kernels[FLASHT_FORWARD] = kernel;
  if (!fit_workspace(work, error)) return false;
  if (work->workspace_bytes < sizeof(counters))
    return FT_FAIL(error, FT_COMPILE, "the templates' counters are not those that this program reads");

  counters totals = {0};
  for (int i = 0; i < LAUNCHES && work->rows > 0; i++)
    if ((i <= 1 && !ft_check_cuda(gpu.cuMemsetD8(work->workspace, 0, sizeof totals), "clear the counters", error)) ||
        !launch_workload(work, error) || !await_gpu(error) ||
        !ft_check_cuda(gpu.cuMemcpyDtoH(&totals, work->workspace, sizeof totals), "read the counters", error))
      return false;
  if (totals.iterations == 0)
    return FT_FAIL(error, FT_INVALID,
                   "the steady loop never ran: it needs several key tiles, and a scale of 0 or more");
  *per_iteration = (double)totals.cycles / (double)totals.iterations;
  return true;
}

bool command_profile(const options *given, ft_error *error) {
  flasht_problem problem;
  if (!problem_from_options(given, &problem, error)) return false;
  if (given->plan) return print_plan(given, &problem, error);
  if (problem.pass != FLASHT_FORWARD) return FT_FAIL(error, FT_UNSUPPORTED, "only the forward pass has cycle counters");
  const ft_device *device = open_matching_gpu(given, error);
  if (!device) return false;
  workload work;
  double whole = 0, bare = 0;
  const bool ok = create_workload(&problem, (uint64_t)given->seed, &work, error) && upload_inputs(&work, error) &&
                  count_cycles(device, &work, FT_TIMED, &whole, error) &&
                  count_cycles(device, &work, FT_TIMED_BARE, &bare, error);
  free_workload(&work);
  if (!ok) return false;
  printf("cycles    %.0f per iteration; %.0f without the softmax's vector work\n", whole, bare);
  printf("interval  %.1f%% of an iteration, the tensor cores wait for that work\n", 100 * (whole - bare) / whole);
  return true;
}
