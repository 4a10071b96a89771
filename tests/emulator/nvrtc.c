// Stands in for NVRTC. It swaps the source's PTX layer for ptx_layer.hpp, and compiles the rest unchanged for the host.
#include <dlfcn.h>
#include <fcntl.h>
#include <libgen.h>
#include <limits.h>
#include <spawn.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/wait.h>
#include <unistd.h>

#include "generator/files.h"

#define EXPORT __attribute__((visibility("default")))

enum { SUCCESS = 0, OUT_OF_MEMORY = 1, COMPILATION_FAILED = 6, MAX_FILE_BYTES = 64 << 20 };

typedef struct {
  char *source;
  ft_bytes log, object;
} program;

typedef struct {
  char directory[PATH_MAX - 16], source[PATH_MAX], object[PATH_MAX], log[PATH_MAX];
} scratch;

// A version that no real NVRTC has keeps the two apart in a shared disk cache.
EXPORT int nvrtcVersion(int *major, int *minor) {
  *major = 13;
  *minor = 1000 + LAYER_DIGEST;
  return SUCCESS;
}

EXPORT int nvrtcCreateProgram(program **result, const char *source, const char *name, int header_count,
                              const void *headers, const void *header_names) {
  *result = calloc(1, sizeof **result);
  if (*result) (*result)->source = strdup(source);
  return *result && (*result)->source ? SUCCESS : OUT_OF_MEMORY;
}

// The #line keeps the compiler's messages in step with what `flasht emit` prints.
static bool write_host_source(const char *source, const char *path) {
  const char *begin = strstr(source, "// ==== PTX layer ===="), *end = strstr(source, "// ==== End of PTX layer ====");
  FILE *file = begin && end ? fopen(path, "we") : NULL;
  if (!file) return false;
  int line = 1;
  for (const char *at = source; at < end; at++) line += *at == '\n';
  fprintf(file, "%.*s#include \"ptx_layer.hpp\"\n#line %d \"kernel.cu\"\n%s", (int)(begin - source), source, line, end);
  return fclose(file) == 0;
}

// The build puts the layer's headers and the driver beside this library.
static bool run_compiler(const scratch *files) {
  static const char anchor;
  Dl_info self;
  char library[PATH_MAX], driver[PATH_MAX + 32];
  if (!dladdr(&anchor, &self) || !realpath(self.dli_fname, library)) return false;
  const char *home = dirname(library), *compiler = ft_environment("CXX");
  snprintf(driver, sizeof driver, "%s/libemulated_driver.so", home);
  const char *const command[] = {compiler ? compiler : "c++",
                                 "-std=c++17",
                                 "-O1",
                                 "-fPIC",
                                 "-shared",
                                 "-s",
                                 "-fvisibility=hidden",
                                 "-fno-exceptions",
                                 "-fno-strict-aliasing",
                                 "-ffp-contract=off",
                                 "-Wl,--as-needed",
                                 "-I",
                                 home,
                                 files->source,
                                 driver,
                                 "-o",
                                 files->object,
                                 NULL};
  posix_spawn_file_actions_t actions;
  posix_spawn_file_actions_init(&actions);
  posix_spawn_file_actions_addopen(&actions, STDERR_FILENO, files->log, O_WRONLY | O_CREAT, 0600);
  pid_t process = 0;
  int status = 1;
  if (posix_spawnp(&process, command[0], &actions, NULL, (char *const *)command, environ) == 0)
    waitpid(process, &status, 0);
  posix_spawn_file_actions_destroy(&actions);
  return status == 0;
}

EXPORT int nvrtcCompileProgram(program *job, int option_count, const char *const *options) {
  const char *temporary = ft_environment("TMPDIR");
  scratch files;
  snprintf(files.directory, sizeof files.directory, "%s/flasht-emulator-XXXXXX", temporary ? temporary : "/tmp");
  if (!mkdtemp(files.directory)) return COMPILATION_FAILED;
  snprintf(files.source, sizeof files.source, "%s/kernel.cpp", files.directory);
  snprintf(files.object, sizeof files.object, "%s/kernel.so", files.directory);
  snprintf(files.log, sizeof files.log, "%s/log", files.directory);
  ft_error ignored;
  const bool ok = write_host_source(job->source, files.source) && run_compiler(&files) &&
                  ft_read_file(files.object, MAX_FILE_BYTES, &job->object, &ignored);
  ft_read_file(files.log, MAX_FILE_BYTES, &job->log, &ignored);
  if (!ok && job->log.size == 0) {
    free(job->log.data);
    job->log.data = strdup("the emulator needs a C++ compiler (c++, or CXX) and a source with a marked PTX layer");
    job->log.size = job->log.data ? strlen(job->log.data) : 0;
  }
  unlink(files.source);
  unlink(files.object);
  unlink(files.log);
  rmdir(files.directory);
  return ok ? SUCCESS : COMPILATION_FAILED;
}

static int give_size(ft_bytes bytes, size_t *size) {
  *size = bytes.size;
  return SUCCESS;
}

static int give_bytes(ft_bytes bytes, char *to) {
  if (bytes.data) memcpy(to, bytes.data, bytes.size);
  return SUCCESS;
}

EXPORT int nvrtcGetProgramLogSize(const program *job, size_t *size) { return give_size(job->log, size); }
EXPORT int nvrtcGetProgramLog(const program *job, char *log) { return give_bytes(job->log, log); }
EXPORT int nvrtcGetCUBINSize(const program *job, size_t *size) { return give_size(job->object, size); }
EXPORT int nvrtcGetCUBIN(const program *job, char *cubin) { return give_bytes(job->object, cubin); }

EXPORT int nvrtcGetPTXSize(const program *job, size_t *size) { return nvrtcGetCUBINSize(job, size); }
EXPORT int nvrtcGetPTX(const program *job, char *ptx) { return nvrtcGetCUBIN(job, ptx); }

// It compiles alike for every target.
EXPORT int nvrtcGetNumSupportedArchs(int *count) {
  *count = 1;
  return SUCCESS;
}

EXPORT int nvrtcGetSupportedArchs(int *numbers) {
  numbers[0] = 70;
  return SUCCESS;
}

EXPORT int nvrtcDestroyProgram(program **job) {
  free((*job)->source);
  free((*job)->log.data);
  free((*job)->object.data);
  free(*job);
  *job = NULL;
  return SUCCESS;
}
