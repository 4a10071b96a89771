#include "cli/compile_pool.h"

#include <errno.h>
#include <sched.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/prctl.h>
#include <sys/wait.h>
#include <unistd.h>

enum { MAX_JOBS = 256 };

// Shared with the child. Pages that a cubin does not reach are never allocated.
typedef struct {
  ft_error error;
  ft_resources resources;
  size_t size;
  char cubin[FT_MAX_CUBIN_BYTES];
} mailbox;

typedef struct {
  pid_t process;  // 0 while the slot is free
  ft_build *build;
  mailbox *result;
} worker;

static _Noreturn void compile_in_child(ft_build *build, mailbox *result) {
  prctl(PR_SET_PDEATHSIG, SIGKILL);
  const bool ok = ft_compile_build(build, &result->error) &&
                  (build->cubin.size <= sizeof result->cubin || FT_FAIL(&result->error, FT_COMPILE, "it is too large"));
  if (ok) {
    result->resources = build->resources;
    result->size = build->cubin.size;
    memcpy(result->cubin, build->cubin.data, build->cubin.size);
  }
  _exit(!ok);
}

static bool start(worker *slot, ft_build *build, ft_error *error) {
  mailbox *result =
      mmap(NULL, sizeof *result, PROT_READ | PROT_WRITE, MAP_SHARED | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
  if (result == MAP_FAILED) return FT_OUT_OF_MEMORY(error);
  ft_set_error(&result->error, FT_COMPILE, "the compiler was killed; if memory is short, lower --jobs");
  const pid_t process = fork();
  if (process == 0) compile_in_child(build, result);
  if (process > 0) {
    *slot = (worker){process, build, result};
    return true;
  }
  ft_set_error(error, FT_SYSTEM, "cannot start a compiler: %s; lower --jobs", strerror(errno));
  munmap(result, sizeof *result);
  return false;
}

static bool collect(const worker *slot, int status, ft_error *error) {
  ft_build *build = slot->build;
  if (status != 0) return FT_FAIL(error, FT_COMPILE, "%s: %s", build->key.text, slot->result->error.message);
  build->resources = slot->result->resources;
  build->cubin = (ft_bytes){malloc(slot->result->size), slot->result->size};
  if (!build->cubin.data) return FT_OUT_OF_MEMORY(error);
  memcpy(build->cubin.data, slot->result->cubin, build->cubin.size);
  return true;
}

static void release(worker *slot) {
  munmap(slot->result, sizeof *slot->result);
  *slot = (worker){0};
}

static void report(const ft_build *build, size_t done, size_t count) {
  fprintf(stderr, "[%zu/%zu] %s%s%s", done, count, build->key.text, *build->overrides ? " ; " : "", build->overrides);
  if (build->resources.spill_bytes) fprintf(stderr, " (warning: spills %d bytes)", build->resources.spill_bytes);
  if (build->resources.serialized) fputs(" (warning: wgmma is serialized)", stderr);
  fputc('\n', stderr);
}

static bool tell(const compile_listener *listener, ft_build *build, bool compiled, ft_error *error) {
  if (compiled) return listener->ended(build, NULL, listener->context, error);
  const ft_error failure = *error;
  return listener->ended(build, &failure, listener->context, error);
}

static worker *find_worker(worker *workers, pid_t process) {
  for (worker *slot = workers; slot < workers + MAX_JOBS; slot++)
    if (slot->process == process) return slot;
  return NULL;
}

static size_t usable_cores(void) {
  cpu_set_t cores;
  return sched_getaffinity(0, sizeof cores, &cores) == 0 ? (size_t)CPU_COUNT(&cores) : 1;
}

bool compile_in_parallel(ft_build **builds, size_t count, size_t jobs, const compile_listener *listener,
                         ft_error *error) {
  worker workers[MAX_JOBS] = {0};
  if (jobs == 0) jobs = usable_cores();
  if (jobs > MAX_JOBS) jobs = MAX_JOBS;
  signal(SIGCHLD, SIG_DFL);  // if our parent ignores it, wait() would never report a child
  bool ok = ft_get_nvrtc(error) != NULL;
  for (size_t started = 0, done = 0; ok && done < count;) {
    if (started < count && started - done < jobs) {
      ok = start(find_worker(workers, 0), builds[started++], error);
      continue;
    }
    int status = 0;
    const pid_t process = wait(&status);
    if (process < 0) ok = errno == EINTR || FT_FAIL(error, FT_SYSTEM, "lost a compiler: %s", strerror(errno));
    worker *slot = find_worker(workers, process);
    if (!slot) continue;
    ok = collect(slot, status, error);
    done++;
    if (ok) report(slot->build, done, count);
    if (listener) ok = tell(listener, slot->build, ok, error);
    release(slot);
  }
  for (worker *slot = workers; slot < workers + MAX_JOBS; slot++) {
    if (!slot->process) continue;
    kill(slot->process, SIGKILL);
    waitpid(slot->process, NULL, 0);
    release(slot);
  }
  return ok;
}
