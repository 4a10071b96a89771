#include "generator/nvrtc.h"

#include <dlfcn.h>
#include <pthread.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

static const char *const SONAMES[] = {"libnvrtc.so.13", "libnvrtc.so.12"};

static struct {
  int (*version)(int *major, int *minor);
  int (*create)(void **program, const char *source, const char *name, int headers, const void *, const void *);
  int (*compile)(void *program, int option_count, const char *const *options);
  int (*log_size)(void *program, size_t *size);
  int (*log)(void *program, char *log);
  int (*cubin_size)(void *program, size_t *size);
  int (*cubin)(void *program, char *cubin);
  int (*ptx_size)(void *program, size_t *size);
  int (*ptx)(void *program, char *ptx);
  int (*target_count)(int *count);
  int (*targets)(int *numbers);
  int (*destroy)(void **program);
} api;

static ft_nvrtc loaded;
static int loaded_minor;
static ft_error load_error;

static _Atomic size_t preferred;  // among SONAMES

void ft_suit_nvrtc_to_driver(int cuda_version) { preferred = cuda_version < 13000; }

static void *open_in(const char *directory, const char *subdirectory, const char *soname, int flags) {
  char path[PATH_MAX];
  if (directory) snprintf(path, sizeof path, "%s%s%s", directory, subdirectory, soname);
  return directory ? dlopen(path, RTLD_LAZY | flags) : NULL;
}

static void *open_version(const char *soname, int flags) {
  const char *chosen = ft_environment("FLASHT_NVRTC");
  if (chosen) return ft_is_directory(chosen) ? open_in(chosen, "/", soname, flags) : dlopen(chosen, RTLD_LAZY | flags);
  void *library = open_in("", "", soname, flags);
  const char *const toolkits[] = {ft_environment("CUDA_HOME"), ft_environment("CUDA_PATH"), "/usr/local/cuda"};
  for (size_t i = 0; !library && i < FT_COUNT(toolkits); i++) library = open_in(toolkits[i], "/lib64/", soname, flags);
#ifdef FLASHT_NVRTC_DIR
  if (!library) library = open_in(FLASHT_NVRTC_DIR, "/", soname, flags);
#endif
  return library;
}

// One that the application has loaded comes first, unless the driver is too old for it.
static void *open_library(int flags) {
  const struct {
    size_t version;
    int flags;
  } attempts[] = {{preferred, RTLD_NOLOAD}, {1, RTLD_NOLOAD}, {preferred, flags}, {!preferred, flags}};
  void *library = NULL;
  for (size_t i = 0; !library && i < FT_COUNT(attempts); i++)
    library = open_version(SONAMES[attempts[i].version], attempts[i].flags);
  return library;
}

bool ft_nvrtc_is_resident(void) {
  void *library = open_library(RTLD_NOLOAD);
  if (library) dlclose(library);
  return library != NULL;
}

static bool bind_functions(void *library, ft_error *error) {
  const struct {
    const char *name;
    void *slot;
  } functions[] = {{"nvrtcVersion", &api.version},
                   {"nvrtcCreateProgram", &api.create},
                   {"nvrtcCompileProgram", &api.compile},
                   {"nvrtcGetProgramLogSize", &api.log_size},
                   {"nvrtcGetProgramLog", &api.log},
                   {"nvrtcGetCUBINSize", &api.cubin_size},
                   {"nvrtcGetCUBIN", &api.cubin},
                   {"nvrtcDestroyProgram", &api.destroy},
                   {"nvrtcGetPTXSize", &api.ptx_size},
                   {"nvrtcGetPTX", &api.ptx},
                   {"nvrtcGetNumSupportedArchs", &api.target_count},
                   {"nvrtcGetSupportedArchs", &api.targets}};
  for (size_t i = 0; i < FT_COUNT(functions); i++) {
    void *address = dlsym(library, functions[i].name);
    if (!address) return FT_FAIL(error, FT_NO_KERNEL, "the library has no %s", functions[i].name);
    memcpy(functions[i].slot, &address, sizeof address);
    Dl_info origin;
    if (i == 0 && dladdr(address, &origin)) snprintf(loaded.path, sizeof loaded.path, "%s", origin.dli_fname);
  }
  return true;
}

// NVRTC from a Python wheel finds this sibling only if it is loaded already.
static void preload_builtins(void) {
  const char *slash = strrchr(loaded.path, '/');
  if (!slash) return;
  char path[PATH_MAX + 64];
  snprintf(path, sizeof path, "%.*s/libnvrtc-builtins.so.%d.%d", (int)(slash - loaded.path), loaded.path, loaded.major,
           loaded_minor);
  dlopen(path, RTLD_LAZY);
}

static bool load(ft_error *error) {
  void *library = open_library(0);
  if (!library && ft_environment("FLASHT_NVRTC")) return FT_FAIL(error, FT_NO_KERNEL, "FLASHT_NVRTC: %s", dlerror());
  if (!library) return FT_FAIL(error, FT_NO_KERNEL, "neither %s nor %s was found", SONAMES[0], SONAMES[1]);
  if (!bind_functions(library, error)) return false;
  if (api.version(&loaded.major, &loaded_minor) != 0 || loaded.major < 12)
    return FT_FAIL(error, FT_NO_KERNEL, "%s is older than version 12", loaded.path);
  snprintf(loaded.version, sizeof loaded.version, "nvrtc-%d.%d", loaded.major, loaded_minor);
  preload_builtins();
  return true;
}

static void load_once(void) {
  if (load(&load_error)) return;
  ft_set_error(&load_error, FT_NO_KERNEL,
               "cannot load NVRTC, which compiles kernels (%s); install the CUDA toolkit or the nvidia-cuda-nvrtc "
               "wheel and set FLASHT_NVRTC to its libnvrtc.so, or use a pack (FLASHT_PACKS)",
               load_error.message);
}

const ft_nvrtc *ft_get_nvrtc(ft_error *error) {
  static pthread_once_t once = PTHREAD_ONCE_INIT;
  pthread_once(&once, load_once);
  if (load_error.kind == FT_OK) return &loaded;
  *error = load_error;
  return NULL;
}

static int largest_number_after(const char *log, const char *phrase) {
  long largest = 0;
  for (const char *at = strstr(log, phrase); at; at = strstr(at + 1, phrase)) {
    const long number = strtol(at + strlen(phrase), NULL, 10);
    if (number > largest) largest = number;
  }
  return (int)largest;
}

static bool fetch(void *program, int (*get_size)(void *, size_t *), int (*get)(void *, char *), ft_bytes *result) {
  *result = (ft_bytes){0};
  if (get_size(program, &result->size) == 0) result->data = calloc(result->size + 1, 1);
  if (result->data && get(program, result->data) == 0) return true;
  free(result->data);
  *result = (ft_bytes){0};
  return false;
}

static bool knows_target(int number) {
  int count = 0, numbers[256];
  if (api.target_count(&count) != 0 || count > (int)FT_COUNT(numbers) || api.targets(numbers) != 0) return false;
  while (count > 0 && numbers[count - 1] != number) count--;
  return count > 0;
}

// A cubin runs on the later chips of its major version, and PTX on all later ones. Returns whether it is a cubin.
static bool name_architecture(const char *target, char *option, size_t size) {
  const int wanted = (int)strtol(target + strlen("sm_"), NULL, 10);
  int known = wanted / 10 * 10;
  while (known > 0 && !knows_target(known)) known -= 10;
  const bool is_cubin = knows_target(wanted) || known / 10 == wanted / 10;
  if (knows_target(wanted)) snprintf(option, size, "--gpu-architecture=%s", target);
  else snprintf(option, size, "--gpu-architecture=%s_%d", is_cubin ? "sm" : "compute", known);
  return is_cubin;
}

bool ft_nvrtc_compile(const char *source, const char *target, ft_bytes *cubin, ft_resources *resources,
                      ft_error *error) {
  if (!ft_get_nvrtc(error)) return false;
  char architecture[64];
  const bool is_cubin = name_architecture(target, architecture, sizeof architecture);
  // From 12.9 on NVRTC has a cache of its own, and a hit there has no resource report.
  const char *const options[] = {architecture, FT_NVRTC_OPTIONS, "--no-cache"};
  const bool has_cache = loaded.major > 12 || loaded_minor >= 9;

  void *program = NULL;
  if (api.create(&program, source, "kernel.cu", 0, NULL, NULL) != 0) return FT_OUT_OF_MEMORY(error);
  const int status = api.compile(program, (int)FT_COUNT(options) - !has_cache, options);
  ft_bytes log;
  const char *report = fetch(program, api.log_size, api.log, &log) ? log.data : "";
  const bool ok =
      status == 0 && fetch(program, is_cubin ? api.cubin_size : api.ptx_size, is_cubin ? api.cubin : api.ptx, cubin);
  if (ok) {
    *resources = (ft_resources){largest_number_after(report, "Used "), largest_number_after(report, "stack frame, "),
                                strstr(report, "are serialized") != NULL};
  } else {
    ft_set_error(error, FT_COMPILE, "%s failed with status %d; `flasht emit` prints the source\n%s", loaded.version,
                 status, report);
  }
  free(log.data);
  api.destroy(&program);
  return ok;
}
