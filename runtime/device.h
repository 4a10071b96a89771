// GPUs, their contexts, and whose memory a pointer is.
#ifndef FLASHT_DEVICE_H
#define FLASHT_DEVICE_H

#include <stdint.h>

#include "generator/error.h"

enum { FT_MAX_DEVICES = 64 };

typedef struct {
  int ordinal;
  int arch;  // 90 for sm_90
  int sm_count;
} ft_device;

// Loads the driver if need be. A negative `ordinal` means the GPU that holds `hint`, or else the current one, or else
// 0.
const ft_device *ft_choose_device(int64_t ordinal, const void *hint, ft_error *error);

void *ft_primary_context(const ft_device *device, ft_error *error);

// Makes a context of the device current, unless one is. Pass `*pushed` to ft_leave_device afterwards.
bool ft_enter_device(const ft_device *device, bool *pushed, ft_error *error);
void ft_leave_device(bool pushed);

bool ft_is_device_memory(uint64_t address);

// Refuses host memory and other GPUs' memory. Call it with the device entered.
bool ft_check_residence(const ft_device *device, const char *name, const void *pointer, void *stream, ft_error *error);

#endif
