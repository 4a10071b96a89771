// Follows a launch record.
#ifndef FLASHT_LAUNCH_H
#define FLASHT_LAUNCH_H

#include "runtime/kernel.h"
#include "runtime/params.h"

// Call it with the device entered.
bool ft_launch_kernel(const ft_kernel *kernel, const ft_work *work, ft_params *params, void *stream, ft_error *error);

#endif
