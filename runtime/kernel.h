// A kernel that is loaded on one GPU. It stays so for the life of the process.
#ifndef FLASHT_KERNEL_H
#define FLASHT_KERNEL_H

#include "generator/pack.h"
#include "runtime/device.h"
#include "runtime/record.h"

typedef struct {
  char *key, *schedule, *origin;
  ft_record record;
  void *entry_points[FT_MAX_LAUNCHES];
} ft_kernel;

// `source` is "pack", "cache" or "jit". Call it with the device entered.
bool ft_load_kernel(const ft_device *device, const ft_pack *pack, const ft_entry *entry, const char *source,
                    ft_kernel *kernel, ft_error *error);

#endif
