#include "runtime/device.h"

#include <inttypes.h>
#include <pthread.h>
#include <stdatomic.h>

#include "runtime/driver.h"
#include "runtime/jit.h"

enum { NOT_ON_A_DEVICE = -1, ON_ANY_DEVICE = -2 };

static ft_device devices[FT_MAX_DEVICES];
static _Atomic(void *) primary_contexts[FT_MAX_DEVICES];
static int device_count;
static ft_error survey_error;

static bool read_attribute(int *value, int attribute, int ordinal) {
  return ft_check_cuda(ft_cuda.cuDeviceGetAttribute(value, attribute, ordinal), "query the GPU", &survey_error);
}

static void survey_devices(void) {
  ft_suit_compiler_to_driver(ft_cuda.version);
  for (int i = 0; i < ft_cuda.device_count && i < FT_MAX_DEVICES; i++) {
    int major = 0, minor = 0, sm_count = 0;
    if (!read_attribute(&major, FT_CU_COMPUTE_MAJOR, i) || !read_attribute(&minor, FT_CU_COMPUTE_MINOR, i) ||
        !read_attribute(&sm_count, FT_CU_SM_COUNT, i))
      return;
    devices[device_count++] = (ft_device){i, 10 * major + minor, sm_count};
  }
}

static int owner_of(const void *pointer) {
  static const int ATTRIBUTES[] = {FT_CU_POINTER_MEMORY_TYPE, FT_CU_POINTER_IS_MANAGED, FT_CU_POINTER_DEVICE};
  int type = 0, managed = 0, ordinal = 0;
  void *values[] = {&type, &managed, &ordinal};
  if (ft_cuda.cuPointerGetAttributes(FT_COUNT(ATTRIBUTES), ATTRIBUTES, values, (uintptr_t)pointer) != 0)
    return NOT_ON_A_DEVICE;
  if (managed) return ON_ANY_DEVICE;
  return type == FT_CU_MEMORY_DEVICE ? ordinal : NOT_ON_A_DEVICE;
}

bool ft_is_device_memory(uint64_t address) {
  return owner_of((const void *)(uintptr_t)address) != NOT_ON_A_DEVICE;  // NOLINT(performance-no-int-to-ptr)
}

static int current_device(void) {
  int ordinal = 0;
  return ft_cuda.cuCtxGetDevice(&ordinal) == 0 ? ordinal : NOT_ON_A_DEVICE;
}

const ft_device *ft_choose_device(int64_t ordinal, const void *hint, ft_error *error) {
  static pthread_once_t once = PTHREAD_ONCE_INIT;
  if (!ft_load_driver(error)) return NULL;
  pthread_once(&once, survey_devices);
  if (survey_error.kind != FT_OK) {
    *error = survey_error;
    return NULL;
  }
  if (ordinal < 0 && hint) ordinal = owner_of(hint);
  if (ordinal < 0) ordinal = current_device();
  if (ordinal < 0) ordinal = 0;
  if (ordinal < device_count) return &devices[ordinal];
  ft_set_error(error, FT_INVALID, "there is no GPU %" PRId64 ": this process sees %d; check CUDA_VISIBLE_DEVICES",
               ordinal, device_count);
  return NULL;
}

void *ft_primary_context(const ft_device *device, ft_error *error) {
  void *context = primary_contexts[device->ordinal];
  if (context) return context;
  if (!ft_check_cuda(ft_cuda.cuDevicePrimaryCtxRetain(&context, device->ordinal), "open the GPU", error)) return NULL;
  primary_contexts[device->ordinal] = context;
  return context;
}

bool ft_enter_device(const ft_device *device, bool *pushed, ft_error *error) {
  *pushed = false;
  if (current_device() == device->ordinal) return true;
  void *context = ft_primary_context(device, error);
  *pushed = context && ft_check_cuda(ft_cuda.cuCtxPushCurrent(context), "switch to the GPU", error);
  return *pushed;
}

void ft_leave_device(bool pushed) {
  void *context = NULL;
  if (pushed) ft_cuda.cuCtxPopCurrent(&context);
}

bool ft_check_residence(const ft_device *device, const char *name, const void *pointer, void *stream, ft_error *error) {
  const int owner = owner_of(pointer);
  if (owner == device->ordinal || owner == ON_ANY_DEVICE) return true;
  if (owner != NOT_ON_A_DEVICE)
    return FT_FAIL(error, FT_INVALID, "%s is on GPU %d, and the call runs on GPU %d: put everything on one GPU", name,
                   owner, device->ordinal);
  // Memory that a graph allocates for itself does not exist until the graph runs.
  int capturing = 0;
  if (ft_cuda.cuStreamIsCapturing(stream, &capturing) == 0 && capturing) return true;
  return FT_FAIL(error, FT_INVALID, "%s (%p) is not device memory: copy it to the GPU first", name, pointer);
}
