#include "runtime/driver.h"

#include <dlfcn.h>
#include <pthread.h>
#include <string.h>

#include "generator/files.h"

enum { API_VERSION = 12000 };

ft_driver ft_cuda;
static int (*get_proc_address)(const char *name, void **address, int version, uint64_t flags, int *found);
static ft_error load_error;

static const char *describe(int status) {
  const char *text = NULL;
  return ft_cuda.cuGetErrorString(status, &text) == 0 && text ? text : "unknown error";
}

bool ft_check_cuda(int status, const char *action, ft_error *error) {
  return status == 0 || FT_FAIL(error, FT_DRIVER, "cannot %s: %s (CUDA error %d)", action, describe(status), status);
}

static bool too_old(const char *missing, ft_error *error) {
  return FT_FAIL(error, FT_DRIVER, "the NVIDIA driver has no %s: upgrade it to version 525 or later", missing);
}

bool ft_bind_driver_function(const char *name, void *slot, ft_error *error) {
  void *address = NULL;
  if (get_proc_address(name, &address, API_VERSION, 0, NULL) != 0 || !address) return too_old(name, error);
  memcpy(slot, &address, sizeof address);
  return true;
}

static bool load(ft_error *error) {
  const char *chosen = ft_environment("FLASHT_DRIVER");
  void *library = dlopen(chosen ? chosen : "libcuda.so.1", RTLD_LAZY);
  if (!library)
    return FT_FAIL(error, FT_DRIVER, "cannot load the NVIDIA driver (%s): %s", dlerror(),
                   chosen ? "correct or unset FLASHT_DRIVER" : "install it, or start the container with --gpus all");
  void *address = dlsym(library, "cuGetProcAddress_v2");
  if (!address) return too_old("cuGetProcAddress_v2", error);
  memcpy(&get_proc_address, &address, sizeof address);

#define BIND(name, ...) \
  if (!ft_bind_driver_function(#name, &ft_cuda.name, error)) return false;
  FT_DRIVER_FUNCTIONS(BIND)
#undef BIND

  if (ft_check_cuda(ft_cuda.cuInit(0), "start the NVIDIA driver", error) &&
      ft_check_cuda(ft_cuda.cuDriverGetVersion(&ft_cuda.version), "read the driver's version", error) &&
      ft_check_cuda(ft_cuda.cuDeviceGetCount(&ft_cuda.device_count), "count the GPUs", error))
    return true;
  return FT_FAIL(error, FT_DRIVER, "%s; check that nvidia-smi lists a GPU, and that CUDA_VISIBLE_DEVICES allows it",
                 error->message);
}

static void load_once(void) { load(&load_error); }

bool ft_load_driver(ft_error *error) {
  static pthread_once_t once = PTHREAD_ONCE_INIT;
  pthread_once(&once, load_once);
  if (load_error.kind != FT_OK) *error = load_error;
  return load_error.kind == FT_OK;
}
