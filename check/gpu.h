// Driver calls that the program and the tests need, and the library does not.
#ifndef FLASHT_GPU_H
#define FLASHT_GPU_H

#include "runtime/device.h"
#include "runtime/driver.h"

#define GPU_FUNCTIONS(X)                                             \
  X(cuMemAlloc, void **memory, size_t size)                          \
  X(cuMemFree, void *memory)                                         \
  X(cuMemcpyHtoD, void *to, const void *from, size_t size)           \
  X(cuMemcpyDtoH, void *to, const void *from, size_t size)           \
  X(cuMemsetD8, void *memory, unsigned char value, size_t size)      \
  X(cuMemsetD16, void *memory, uint16_t value, size_t count)         \
  X(cuEventCreate, void **event, unsigned flags)                     \
  X(cuEventRecord, void *event, void *stream)                        \
  X(cuEventElapsedTime, float *milliseconds, void *start, void *end) \
  X(cuCtxSetCurrent, void *context)                                  \
  X(cuCtxSynchronize, void)

typedef struct {
  GPU_FUNCTIONS(FT_DECLARE_DRIVER_FUNCTION)
} gpu_functions;

extern gpu_functions gpu;

// Makes a GPU current on this thread, and fills in `gpu`. FLASHT_AUTO keeps the current one.
const ft_device *open_gpu(int64_t ordinal, ft_error *error);

bool await_gpu(ft_error *error);

double seconds_now(void);

#endif
