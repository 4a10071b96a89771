// Fills in the kernel parameters and follows a launch record.
#ifndef FLASHT_LAUNCH_H
#define FLASHT_LAUNCH_H

#include "runtime/kernel.h"

// The problem is resolved and has work to do. Call it with the device entered.
bool ft_launch_kernel(const ft_device *device, const ft_kernel *kernel, const flasht_problem *problem, void *workspace,
                      void *stream, ft_error *error);

#endif
