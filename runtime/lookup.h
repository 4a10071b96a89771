// Finds the kernel for a key: in memory, in a pack, in the disk cache, or by compiling it.
#ifndef FLASHT_LOOKUP_H
#define FLASHT_LOOKUP_H

#include "runtime/kernel.h"

// `schedule` is the caller's overrides, or NULL. Call it with the device entered.
const ft_kernel *ft_find_kernel(const ft_device *device, const ft_key *key, const char *schedule, ft_error *error);

// Whether ft_find_kernel should succeed, found out without compiling or loading.
bool ft_kernel_is_available(const ft_key *key, const char *schedule, ft_error *error);

#endif
