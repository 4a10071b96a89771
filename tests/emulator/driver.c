// Stands in for libcuda.so.1. It has three GPUs, with one to three SMs, and a launch ends before its call returns.
#include <dlfcn.h>
#include <elf.h>
#include <pthread.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <time.h>
#include <unistd.h>

#include "check/gpu.h"
#include "tests/emulator/machine.h"

enum {
  SUCCESS = 0,
  INVALID_VALUE = 1,
  OUT_OF_MEMORY = 2,
  INVALID_IMAGE = 200,
  INVALID_CONTEXT = 201,
  NOT_FOUND = 500,
  MAP_OUTSIDE_ITS_BUFFER = 700,
  KERNEL_FAULT = 719,
};
enum {
  DEVICE_COUNT = MAX_SMS,
  MAX_CONTEXT_DEPTH = 16,
  MAX_EVENTS = 16,
  MAX_KERNELS = 4096,
  DEFAULT_SHARED_BYTES = 48 << 10
};

typedef struct {
  void (*entry)(const void *params);
  uint32_t shared_limit[DEVICE_COUNT];
} kernel;

static pthread_mutex_t machine = PTHREAD_MUTEX_INITIALIZER;
static int contexts[DEVICE_COUNT];  // a context is the address of one of these
static _Thread_local int *context_stack[MAX_CONTEXT_DEPTH];
static _Thread_local int context_depth;
static _Thread_local char last_fault[4200];
static kernel kernels[MAX_KERNELS];
static _Atomic int kernel_count;

// Exports each function, and checks its definition against the signature that the product calls.
#define cuMemAlloc cuMemAlloc_v2
#define cuMemcpyHtoD cuMemcpyHtoD_v2
#define cuMemcpyDtoH cuMemcpyDtoH_v2
#define DECLARE(name, ...) __attribute__((visibility("default"))) int name(__VA_ARGS__);
FT_DRIVER_FUNCTIONS(DECLARE)
GPU_FUNCTIONS(DECLARE)

static int setting(const char *name, int fallback) {
  const char *text = getenv(name);
  return text && *text ? (int)strtol(text, NULL, 10) : fallback;
}

static int seed(void) { return abs(setting("FLASHT_EMULATOR_SEED", 0)); }
static int sm_count(int device) { return 1 + (seed() % MAX_SMS + device + 1) % MAX_SMS; }
// The further SMs are as if other work held them.
static int claimed_sm_count(int device) { return setting("FLASHT_EMULATOR_SMS", sm_count(device)); }
int current_device(void) { return context_stack[context_depth] ? (int)(context_stack[context_depth] - contexts) : -1; }
static int architecture(void) { return setting("FLASHT_EMULATOR_ARCH", 90); }

static int shared_limit(void) {
  switch (architecture()) {
    case 75: return 64 << 10;
    case 80:
    case 87: return 163 << 10;
    case 86:
    case 89:
    case 120:
    case 121: return 99 << 10;
    default: return MAX_SHARED_BYTES;
  }
}

static int status_if(bool ok, int otherwise) { return ok ? SUCCESS : otherwise; }

static int answer(int *slot, int value) {
  *slot = value;
  return SUCCESS;
}

int cuInit(unsigned flags) { return status_if(flags == 0, INVALID_VALUE); }
int cuDriverGetVersion(int *version) { return answer(version, 13000); }
int cuDeviceGetCount(int *count) { return answer(count, DEVICE_COUNT); }
int cuStreamIsCapturing(void *stream, int *status) { return answer(status, 0); }
int cuThreadExchangeStreamCaptureMode(int *mode) { return SUCCESS; }
int cuCtxSynchronize(void) { return status_if(current_device() >= 0, INVALID_CONTEXT); }
int cuCtxGetDevice(int *device) { return current_device() < 0 ? INVALID_CONTEXT : answer(device, current_device()); }

// An event is the thread's processor time, in seconds, since every launch has ended when it returns.
int cuEventCreate(void **event, unsigned flags) {
  static double events[MAX_EVENTS];
  static _Atomic int count;
  const int index = count++;
  *event = index < MAX_EVENTS ? &events[index] : NULL;
  return status_if(*event != NULL, INVALID_VALUE);
}

int cuEventRecord(void *event, void *stream) {
  struct timespec now;
  clock_gettime(CLOCK_THREAD_CPUTIME_ID, &now);
  *(double *)event = (double)now.tv_sec + 1e-9 * (double)now.tv_nsec;
  return SUCCESS;
}

int cuEventElapsedTime(float *milliseconds, void *start, void *end) {
  *milliseconds = (float)(1e3 * (*(double *)end - *(double *)start));
  return SUCCESS;
}

int cuGetErrorString(int status, const char **text) {
  *text = status == KERNEL_FAULT             ? last_fault
          : status == MAP_OUTSIDE_ITS_BUFFER ? "emulator: the tensor map does not lie inside one allocation"
                                             : "the emulated driver refused the call";
  return SUCCESS;
}

int cuDeviceGetName(char *name, int size, int device) {
  snprintf(name, (size_t)size, "FlashT emulator");
  return SUCCESS;
}

int cuDeviceGetAttribute(int *value, int attribute, int device) {
  const int arch = architecture();
  switch (attribute) {
    case FT_CU_SM_COUNT: return answer(value, claimed_sm_count(device));
    case FT_CU_COMPUTE_MAJOR: return answer(value, arch / 10);
    case FT_CU_COMPUTE_MINOR: return answer(value, arch % 10);
    default: return INVALID_VALUE;
  }
}

int cuDevicePrimaryCtxRetain(void **context, int device) {
  *context = &contexts[device];
  return SUCCESS;
}

int cuCtxSetCurrent(void *context) {
  context_stack[context_depth] = context;
  return SUCCESS;
}

int cuCtxPushCurrent(void *context) {
  if (context_depth + 1 == MAX_CONTEXT_DEPTH) return INVALID_VALUE;
  context_stack[++context_depth] = context;
  return SUCCESS;
}

int cuCtxPopCurrent(void **context) {
  if (context_depth == 0) return INVALID_CONTEXT;
  *context = context_stack[context_depth--];
  return SUCCESS;
}

static int owner_of(uint64_t address, size_t bytes) {
  pthread_mutex_lock(&machine);
  const int device = device_holding(address, bytes);
  pthread_mutex_unlock(&machine);
  return device;
}

int cuPointerGetAttributes(unsigned count, const int *attributes, void **values, uint64_t pointer) {
  pthread_mutex_lock(&machine);
  const int device = device_holding(pointer, 1);
  const uint64_t mapped = is_registered(pointer) ? pointer : 0;
  pthread_mutex_unlock(&machine);
  for (unsigned i = 0; i < count; i++) {
    if (attributes[i] == FT_CU_POINTER_MEMORY_TYPE) answer(values[i], device < 0 ? 0 : FT_CU_MEMORY_DEVICE);
    else if (attributes[i] == FT_CU_POINTER_ON_DEVICE) memcpy(values[i], &mapped, sizeof mapped);
    else answer(values[i], attributes[i] == FT_CU_POINTER_DEVICE ? device : 0);
  }
  return SUCCESS;
}

int cuMemHostRegister(void *memory, size_t size, unsigned flags) {
  if (current_device() < 0) return INVALID_CONTEXT;
  pthread_mutex_lock(&machine);
  register_host_memory(memory, size);
  pthread_mutex_unlock(&machine);
  return SUCCESS;
}

int cuMemAlloc(void **memory, size_t size) {
  if (current_device() < 0) return INVALID_CONTEXT;
  pthread_mutex_lock(&machine);
  *memory = allocate_global(size, current_device());
  pthread_mutex_unlock(&machine);
  return status_if(*memory, OUT_OF_MEMORY);
}

int cuMemFree(void *memory) {
  pthread_mutex_lock(&machine);
  const bool freed = free_global(memory);
  pthread_mutex_unlock(&machine);
  return status_if(freed, INVALID_VALUE);
}

int cuMemcpyHtoD(void *to, const void *from, size_t size) {
  return status_if(owner_of((uintptr_t)to, size) >= 0 && memcpy(to, from, size), INVALID_VALUE);
}

int cuMemcpyDtoH(void *to, const void *from, size_t size) {
  return status_if(owner_of((uintptr_t)from, size) >= 0 && memcpy(to, from, size), INVALID_VALUE);
}

int cuMemsetD8(void *memory, unsigned char value, size_t size) {
  return status_if(owner_of((uintptr_t)memory, size) >= 0 && memset(memory, value, size), INVALID_VALUE);
}

int cuMemsetD8Async(void *memory, unsigned char value, size_t size, void *stream) {
  return cuMemsetD8(memory, value, size);
}

int cuMemsetD16(void *memory, uint16_t value, size_t count) {
  if (owner_of((uintptr_t)memory, count * sizeof value) < 0) return INVALID_VALUE;
  for (size_t i = 0; i < count; i++) ((uint16_t *)memory)[i] = value;
  return SUCCESS;
}

// The "cubin" is a shared object for the host, whose section headers come last. The file stays open, because dlopen
// would take a reused descriptor's path for the library that it already has.
int cuLibraryLoadData(void **library, const void *code, void *options, void *values, unsigned option_count,
                      void *library_options, void *library_values, unsigned library_option_count) {
  Elf64_Ehdr header;
  memcpy(&header, code, sizeof header);
  const size_t size = header.e_shoff + (size_t)header.e_shnum * header.e_shentsize;
  const int file = header.e_machine == EM_CUDA ? -1 : memfd_create("kernel", MFD_CLOEXEC);
  char path[64];
  snprintf(path, sizeof path, "/proc/self/fd/%d", file);
  *library = file >= 0 && write(file, code, size) == (ssize_t)size ? dlopen(path, RTLD_NOW) : NULL;
  return status_if(*library, INVALID_IMAGE);
}

int cuLibraryUnload(void *library) { return status_if(dlclose(library) == 0, INVALID_VALUE); }

int cuLibraryGetKernel(void **handle, void *library, const char *name) {
  void *entry = dlsym(library, name);
  for (int known = 0; entry && known < kernel_count && known < MAX_KERNELS; known++)  // each has one set of limits
    if (memcmp(&kernels[known].entry, &entry, sizeof entry) == 0) return *handle = &kernels[known], SUCCESS;
  const int index = kernel_count++;
  if (!entry || index >= MAX_KERNELS) return NOT_FOUND;
  memcpy(&kernels[index].entry, &entry, sizeof entry);
  for (int device = 0; device < DEVICE_COUNT; device++) kernels[index].shared_limit[device] = DEFAULT_SHARED_BYTES;
  *handle = &kernels[index];
  return SUCCESS;
}

int cuKernelGetFunction(void **function, void *handle) {
  *function = handle;
  return cuCtxSynchronize();
}

int cuKernelSetAttribute(int attribute, int value, void *handle, int device) {
  if (attribute != FT_CU_MAX_DYNAMIC_SHARED || value > shared_limit()) return INVALID_VALUE;
  ((kernel *)handle)->shared_limit[device] = (uint32_t)value;
  return SUCCESS;
}

int cuTensorMapEncodeTiled(void *map, int type, uint32_t rank, uint64_t address, const uint64_t *sizes,
                           const uint64_t *strides, const uint32_t *box, const uint32_t *steps, int interleave,
                           int swizzle, int promotion, int fill) {
  const bool modelled = type == FT_CU_MAP_UINT16 && rank == 4 && swizzle == FT_CU_MAP_SWIZZLE_128 && !interleave &&
                        !fill && 2 * box[0] == LINE_BYTES && sizes[0] % 8 == 0;
  if (!modelled || (uintptr_t)map % 64 != 0 || !address || address % 16 != 0) return INVALID_VALUE;
  tensor_map encoded = {.address = address, .magic = TENSOR_MAP_MAGIC};
  for (int axis = 0; axis < 4; axis++) {
    if (sizes[axis] == 0 || sizes[axis] > 1ULL << 32 || box[axis] == 0 || box[axis] > 256 || steps[axis] != 1 ||
        (axis < 3 && (strides[axis] % 16 != 0 || strides[axis] >= 1ULL << 40)))
      return INVALID_VALUE;
    encoded.sizes[axis] = sizes[axis];
    encoded.box[axis] = box[axis];
    if (axis < 3) encoded.strides[axis] = strides[axis];
  }
  // Stricter than the driver. The hardware touches a map's first byte for any box that lies wholly off it.
  uint64_t bytes = 2 * sizes[0];
  for (int axis = 1; axis < 4; axis++) bytes += (sizes[axis] - 1) * strides[axis - 1];
  if (owner_of(address, bytes) < 0) return MAP_OUTSIDE_ITS_BUFFER;
  memcpy(map, &encoded, sizeof encoded);
  return cuCtxSynchronize();
}

int cuLaunchKernelEx(const ft_launch_config *config, void *handle, void **arguments, void **extra) {
  static uint64_t launches;
  const kernel *chosen = handle;
  const int device = current_device();
  if (device < 0) return INVALID_CONTEXT;
  if (config->grid[0] == 0 || config->grid[0] > INT32_MAX || config->block[0] == 0 || config->block[0] % 32 != 0 ||
      config->block[0] > MAX_THREADS || config->grid[1] * config->grid[2] * config->block[1] * config->block[2] != 1 ||
      config->shared_bytes > chosen->shared_limit[device])
    return INVALID_VALUE;
  pthread_mutex_lock(&machine);
  const launch request = {.entry = chosen->entry,
                          .params = arguments[0],
                          .ctas = config->grid[0],
                          .threads = config->block[0],
                          .shared_bytes = config->shared_bytes,
                          .sm_count = (uint32_t)sm_count(device),
                          .device = device,
                          .overlaps = config->attribute_count > 0 && config->attributes[0].id == FT_CU_LAUNCH_OVERLAP,
                          .seed = ((uint64_t)seed() << 32) + launches++};
  const char *report = run_launch(&request);
  if (report) snprintf(last_fault, sizeof last_fault, "emulator (seed %d): %s", seed(), report);
  pthread_mutex_unlock(&machine);
  return status_if(!report, KERNEL_FAULT);
}

// Like the real one, it answers a name that it lacks with success and NULL.
__attribute__((visibility("default"))) int cuGetProcAddress_v2(const char *name, void (**address)(void), int version,
                                                               uint64_t flags, int *found) {
  *address = NULL;
#define OFFER(function, ...) \
  if (strcmp(name, #function) == 0) *address = (void (*)(void))(function);
  FT_DRIVER_FUNCTIONS(OFFER)
  GPU_FUNCTIONS(OFFER)
  return SUCCESS;
}
