// The CUDA driver, loaded at run time. Declared here so that building needs no CUDA toolkit.
#ifndef FLASHT_DRIVER_H
#define FLASHT_DRIVER_H

#include <stddef.h>
#include <stdint.h>

#include "generator/error.h"

enum {
  FT_CU_SM_COUNT = 16,
  FT_CU_COMPUTE_MAJOR = 75,
  FT_CU_COMPUTE_MINOR = 76,
  FT_CU_MAX_DYNAMIC_SHARED = 8,
  FT_CU_POINTER_MEMORY_TYPE = 2,
  FT_CU_POINTER_ON_DEVICE = 3,  // the address by which kernels reach it
  FT_CU_POINTER_IS_MANAGED = 8,
  FT_CU_POINTER_DEVICE = 9,
  FT_CU_MEMORY_DEVICE = 2,
  FT_CU_HOST_PORTABLE_AND_MAPPED = 3,
  FT_CU_CAPTURE_RELAXED = 2,
  FT_CU_LAUNCH_OVERLAP = 6,  // programmatic stream serialization
  FT_CU_MAP_UINT16 = 1,
  FT_CU_MAP_SWIZZLE_128 = 3,
  FT_CU_MAP_PROMOTE_128 = 2,
};

typedef struct {
  int id;
  _Alignas(8) int value[16];
} ft_launch_attribute;

typedef struct {
  unsigned grid[3], block[3], shared_bytes;
  void *stream;
  ft_launch_attribute *attributes;
  unsigned attribute_count;
} ft_launch_config;

// The signatures are those of CUDA 12.0, which is the version we ask for.
#define FT_DRIVER_FUNCTIONS(X)                                                                                       \
  X(cuInit, unsigned flags)                                                                                          \
  X(cuDriverGetVersion, int *version)                                                                                \
  X(cuGetErrorString, int status, const char **text)                                                                 \
  X(cuDeviceGetCount, int *count)                                                                                    \
  X(cuDeviceGetName, char *name, int size, int device)                                                               \
  X(cuDeviceGetAttribute, int *value, int attribute, int device)                                                     \
  X(cuDevicePrimaryCtxRetain, void **context, int device)                                                            \
  X(cuCtxGetDevice, int *device)                                                                                     \
  X(cuCtxPushCurrent, void *context)                                                                                 \
  X(cuCtxPopCurrent, void **context)                                                                                 \
  X(cuPointerGetAttributes, unsigned count, const int *attributes, void **values, uint64_t pointer)                  \
  X(cuMemHostRegister, void *memory, size_t size, unsigned flags)                                                    \
  X(cuMemsetD8Async, void *memory, unsigned char value, size_t size, void *stream)                                   \
  X(cuStreamIsCapturing, void *stream, int *status)                                                                  \
  X(cuThreadExchangeStreamCaptureMode, int *mode)                                                                    \
  X(cuLibraryLoadData, void **library, const void *code, void *, void *, unsigned, void *, void *, unsigned)         \
  X(cuLibraryUnload, void *library)                                                                                  \
  X(cuLibraryGetKernel, void **kernel, void *library, const char *name)                                              \
  X(cuKernelGetFunction, void **function, void *kernel)                                                              \
  X(cuKernelSetAttribute, int attribute, int value, void *kernel, int device)                                        \
  X(cuTensorMapEncodeTiled, void *map, int type, uint32_t rank, uint64_t address, const uint64_t *sizes,             \
    const uint64_t *strides, const uint32_t *box, const uint32_t *steps, int interleave, int swizzle, int promotion, \
    int fill)                                                                                                        \
  X(cuLaunchKernelEx, const ft_launch_config *config, void *kernel, void **arguments, void **extra)

#define FT_DECLARE_DRIVER_FUNCTION(name, ...) int (*name)(__VA_ARGS__);

typedef struct {
  FT_DRIVER_FUNCTIONS(FT_DECLARE_DRIVER_FUNCTION)
  int version;  // 13000 for CUDA 13.0
  int device_count;
} ft_driver;

// Filled in once ft_load_driver has succeeded.
extern ft_driver ft_cuda;

bool ft_load_driver(ft_error *error);

// Stores the address of one of the driver's functions in the function pointer at `slot`.
bool ft_bind_driver_function(const char *name, void *slot, ft_error *error);

// Turns a driver call's status into an error that says what we were trying to do.
bool ft_check_cuda(int status, const char *action, ft_error *error);

#endif
