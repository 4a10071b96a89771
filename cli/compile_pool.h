// Compiles in child processes, because NVRTC serializes the threads of one.
#ifndef FLASHT_COMPILE_POOL_H
#define FLASHT_COMPILE_POOL_H

#include "generator/build.h"

// `jobs` of 0 means one for each core. Reports progress on standard error, and stops at the first failure.
bool compile_in_parallel(ft_build **builds, size_t count, size_t jobs, ft_error *error);

#endif
