#include "runtime/launch.h"

#include "runtime/driver.h"

enum { FIRST_DRIVER_TO_CAPTURE_OVERLAP = 12030 };

bool ft_launch_kernel(const ft_kernel *kernel, const ft_work *work, ft_params *params, void *stream, ft_error *error) {
  params->is_first_launch = true;
  bool may_overlap = ft_cuda.version >= FIRST_DRIVER_TO_CAPTURE_OVERLAP;
  for (int i = 0; i < kernel->record.launch_count; i++) {
    const ft_launch *launch = &kernel->record.launches[i];
    if (work->grids[i] == 0) {
      // The kernel after the backward pass's main one counts on it to have waited for those before.
      may_overlap &= launch->grid != FT_GRID_PERSISTENT_ON_KEYS;
      continue;
    }
    ft_launch_attribute overlap = {FT_CU_LAUNCH_OVERLAP, {1}};
    const ft_launch_config config = {.grid = {work->grids[i], 1, 1},
                                     .block = {launch->threads, 1, 1},
                                     .shared_bytes = launch->shared_bytes,
                                     .stream = stream,
                                     .attributes = &overlap,
                                     .attribute_count = launch->overlap && may_overlap};
    void *arguments[] = {params};  // the driver copies as much of it as this kernel declares
    if (!ft_check_cuda(ft_cuda.cuLaunchKernelEx(&config, kernel->entry_points[i], arguments, NULL), "launch the kernel",
                       error))
      return false;
    params->is_first_launch = false;
  }
  return true;
}
