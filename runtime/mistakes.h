// The mailbox in host memory through which kernels report mistakes that only they can see.
#ifndef FLASHT_MISTAKES_H
#define FLASHT_MISTAKES_H

#include "runtime/device.h"
#include "runtime/flasht.h"

// Gives the address by which kernels reach this GPU's mailbox. Call it with the device entered.
bool ft_open_mailbox(const ft_device *device, uint64_t *address, ft_error *error);

// Returns false if there is none. Otherwise it is forgotten, and `error` describes it.
bool ft_take_mistake(flasht_mistake *mistake, ft_error *error);

#endif
