#include "check/gpu.h"

#include <time.h>

gpu_functions gpu;

const ft_device *open_gpu(int64_t ordinal, ft_error *error) {
  const ft_device *device = ft_choose_device(ordinal, NULL, error);
  void *context = device ? ft_primary_context(device, error) : NULL;
  if (!context) return NULL;
#define BIND(name, ...) \
  if (!gpu.name && !ft_bind_driver_function(#name, &gpu.name, error)) return NULL;
  GPU_FUNCTIONS(BIND)
#undef BIND
  return ft_check_cuda(gpu.cuCtxSetCurrent(context), "switch to the GPU", error) ? device : NULL;
}

bool await_gpu(ft_error *error) { return ft_check_cuda(gpu.cuCtxSynchronize(), "finish the kernel", error); }

double seconds_now(void) {
  struct timespec now;
  clock_gettime(CLOCK_MONOTONIC, &now);
  return (double)now.tv_sec + 1e-9 * (double)now.tv_nsec;
}
