// An engine has its own way to allocate and copy, such as cudaMalloc. The examples borrow the driver's at run time,
// so that they build with no CUDA toolkit.
#ifndef EXAMPLES_GPU_H
#define EXAMPLES_GPU_H

#include <dlfcn.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

static struct {
  int (*retain_context)(void **context, int device);
  int (*set_context)(void *context);
  int (*allocate)(void **memory, size_t size);
  int (*upload)(void *to, const void *from, size_t size);
  int (*download)(void *to, const void *from, size_t size);
} cuda;

static void require(int ok, const char *message) {
  if (ok) return;
  fprintf(stderr, "%s\n", message);
  exit(1);
}

static void borrow(void *function, const char *name) {
  const char *chosen = getenv("FLASHT_DRIVER");
  void *driver = dlopen(chosen && *chosen ? chosen : "libcuda.so.1", RTLD_LAZY);
  void *address = driver ? dlsym(driver, name) : NULL;
  require(address != NULL, name);
  memcpy(function, &address, sizeof address);
}

static void open_gpu(void) {
  void *context = NULL;
  borrow(&cuda.retain_context, "cuDevicePrimaryCtxRetain");
  borrow(&cuda.set_context, "cuCtxSetCurrent");
  borrow(&cuda.allocate, "cuMemAlloc_v2");
  borrow(&cuda.upload, "cuMemcpyHtoD_v2");
  borrow(&cuda.download, "cuMemcpyDtoH_v2");
  require(cuda.retain_context(&context, 0) == 0 && cuda.set_context(context) == 0, "cannot open the GPU");
}

static void *on_gpu(const void *data, size_t size) {
  void *memory = NULL;
  require(size == 0 || cuda.allocate(&memory, size) == 0, "out of GPU memory");
  require(!data || cuda.upload(memory, data, size) == 0, "cannot copy to the GPU");
  return memory;
}

// bf16 is the upper half of a float.
typedef union {
  float value;
  uint32_t bits;
} float_bits;

static uint16_t to_bf16(float value) { return (uint16_t)((float_bits){value}.bits >> 16); }
static float from_bf16(uint16_t bits) { return (float_bits){.bits = (uint32_t)bits << 16}.value; }

#endif
