// Processes of our own. The driver survives neither a fork nor a fault, so commands that fork start it only in these.
#ifndef FLASHT_CHILD_H
#define FLASHT_CHILD_H

#include <stddef.h>
#include <sys/types.h>

#include "cli/values.h"

// Zeros, which a child shares. Release it with munmap.
void *shared_memory(size_t size, ft_error *error);

// As fork, but the child ends with its parent. `report` is shared, and holds what to say if it dies without a word.
pid_t start_child(ft_error *report);

typedef struct {
  char name[128];
  int arch;
  int_list every_arch;  // of all the GPUs that this process sees
} gpu_identity;

// Of the GPU that calls would use.
bool identify_gpu(gpu_identity *identity, ft_error *error);

#endif
