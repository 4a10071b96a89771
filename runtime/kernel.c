#include "runtime/kernel.h"

#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "runtime/driver.h"

// Launches of one entry share its limit.
static int most_shared_bytes(const ft_record *record, const char *entry) {
  uint32_t most = 0;
  for (const ft_launch *launch = record->launches; launch < record->launches + record->launch_count; launch++)
    if (strcmp(launch->entry, entry) == 0 && launch->shared_bytes > most) most = launch->shared_bytes;
  return (int)most;
}

static bool find_entry_points(const ft_device *device, void *library, ft_kernel *kernel, ft_error *error) {
  for (int i = 0; i < kernel->record.launch_count; i++) {
    const ft_launch *launch = &kernel->record.launches[i];
    void **handle = &kernel->entry_points[i], *function = NULL;
    // Asking for the function makes the driver load it now, and not at the first launch.
    if (!ft_check_cuda(ft_cuda.cuLibraryGetKernel(handle, library, launch->entry), "find the kernel", error) ||
        !ft_check_cuda(ft_cuda.cuKernelGetFunction(&function, *handle), "load the kernel", error) ||
        !ft_check_cuda(
            ft_cuda.cuKernelSetAttribute(FT_CU_MAX_DYNAMIC_SHARED, most_shared_bytes(&kernel->record, launch->entry),
                                         *handle, device->ordinal),
            "reserve the kernel's shared memory", error))
      return false;
  }
  return true;
}

static bool load_cubin(const ft_device *device, const char *cubin, ft_kernel *kernel, ft_error *error) {
  // Loading is no stream operation, and must not spoil a capture that is under way.
  int mode = FT_CU_CAPTURE_RELAXED;
  ft_cuda.cuThreadExchangeStreamCaptureMode(&mode);
  void *library = NULL;
  const int status = ft_cuda.cuLibraryLoadData(&library, cubin, NULL, NULL, 0, NULL, NULL, 0);
  const bool ok = ft_check_cuda(status, "load the kernel", error) && find_entry_points(device, library, kernel, error);
  if (!ok && status == 0) ft_cuda.cuLibraryUnload(library);
  ft_cuda.cuThreadExchangeStreamCaptureMode(&mode);
  return ok;
}

static bool name_kernel(const ft_pack *pack, const ft_entry *entry, const char *source, ft_kernel *kernel,
                        ft_error *error) {
  kernel->key = strdup(entry->text[FT_KEY]);
  kernel->schedule = strdup(entry->text[FT_SCHEDULE]);
  if (kernel->key && kernel->schedule &&
      asprintf(&kernel->origin, "%s%s%s", source, *pack->name ? " " : "", pack->name) >= 0)
    return true;
  free(kernel->key);
  free(kernel->schedule);
  return FT_OUT_OF_MEMORY(error);
}

bool ft_load_kernel(const ft_device *device, const ft_pack *pack, const ft_entry *entry, const char *source,
                    ft_kernel *kernel, ft_error *error) {
  ft_bytes cubin;
  if (!ft_parse_record(entry->text[FT_RECORD], &kernel->record, error))
    return FT_FAIL(error, error->kind, "%s %s: %s", source, pack->name, error->message);
  if (!ft_unpack_cubin(pack, entry, &cubin, error)) return false;
  const bool loaded = load_cubin(device, cubin.data, kernel, error);
  free(cubin.data);
  if (loaded) return name_kernel(pack, entry, source, kernel, error);
  return FT_FAIL(error, error->kind,
                 "%s; it is from %s %s, built by %s, and the driver supports CUDA %d.%d: if that is older, upgrade "
                 "the driver or build with an older NVRTC (FLASHT_NVRTC)",
                 error->message, source, pack->name, entry->text[FT_COMPILER], ft_cuda.version / 1000,
                 ft_cuda.version % 1000 / 10);
}
