// Compiles in child processes, because NVRTC serializes the threads of one.
#ifndef FLASHT_COMPILE_POOL_H
#define FLASHT_COMPILE_POOL_H

#include "generator/build.h"

// Hears of each build as it ends. `failure` is NULL if it compiled. Returning false stops the pool.
typedef struct {
  bool (*ended)(ft_build *build, const ft_error *failure, void *context, ft_error *error);
  void *context;
} compile_listener;

// `jobs` of 0 means one for each core. Reports progress on standard error. With no listener, a failure stops it.
bool compile_in_parallel(ft_build **builds, size_t count, size_t jobs, const compile_listener *listener,
                         ft_error *error);

#endif
