// Runs the trials in a child process, and starts another when a kernel faults or hangs.
#include <errno.h>
#include <signal.h>
#include <stdio.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/prctl.h>
#include <sys/wait.h>
#include <unistd.h>

#include "cli/gpu.h"
#include "cli/tune/job.h"
#include "generator/hash.h"
#include "runtime/flasht.h"

enum { POLL_MICROSECONDS = 5000 };

static void *shared_memory(size_t size, ft_error *error) {
  void *memory = mmap(NULL, size, PROT_READ | PROT_WRITE, MAP_SHARED | MAP_ANONYMOUS, -1, 0);
  if (memory != MAP_FAILED) return memory;
  ft_set_error(error, FT_SYSTEM, "out of host memory");
  return NULL;
}

// `report` is shared, and holds what to say if the child dies without a word.
static pid_t start_child(ft_error *report) {
  ft_set_error(report, FT_SYSTEM, "the process that uses the GPU was killed");
  signal(SIGCHLD, SIG_DFL);
  fflush(NULL);
  const pid_t child = fork();
  if (child == 0) prctl(PR_SET_PDEATHSIG, SIGKILL);
  if (child < 0) ft_set_error(report, FT_SYSTEM, "cannot start a process: %s", strerror(errno));
  return child;
}

static bool read_identity(gpu_identity *identity, ft_error *error) {
  const ft_device *device = ft_choose_device(FLASHT_AUTO, NULL, error);
  if (!device) return false;
  identity->arch = device->arch;
  return ft_check_cuda(ft_cuda.cuDeviceGetName(identity->name, sizeof identity->name - 1, device->ordinal),
                       "name the GPU", error);
}

bool identify_gpu(gpu_identity *identity, ft_error *error) {
  struct {
    gpu_identity identity;
    ft_error error;
  } *shared = shared_memory(sizeof *shared, error);
  if (!shared) return false;
  const pid_t child = start_child(&shared->error);
  if (child == 0) _exit(!read_identity(&shared->identity, &shared->error));
  int status = 1;
  if (child > 0) waitpid(child, &status, 0);
  *identity = shared->identity;
  *error = shared->error;
  munmap(shared, sizeof *shared);
  return status == 0;
}

// Whether it ended well. If not, game->error says why.
static bool watch(pid_t child, contest *game, double patience) {
  unsigned launches = game->launches;
  double since = seconds_now();
  int status = 1;
  for (; waitpid(child, &status, WNOHANG) == 0; usleep(POLL_MICROSECONDS)) {
    if (game->running == NOBODY || game->launches != launches) launches = game->launches, since = seconds_now();
    if (seconds_now() - since <= patience) continue;
    kill(child, SIGKILL);
    waitpid(child, NULL, 0);
    return FT_FAIL(&game->error, FT_DRIVER, "it hung, or took over %g s (--timeout)", patience);
  }
  return status == 0;
}

static bool supervise(const tune_job *job, const char *path, contest *game, ft_error *error) {
  for (bool ended = find_winner(game) != NOBODY; !ended && seconds_now() < job->deadline;) {
    game->running = NOBODY;
    const pid_t child = start_child(&game->error);
    if (child == 0) _exit(!run_trials(job, game, &game->error));
    ended = child > 0 && watch(child, game, job->given->timeout);
    if (!ended && game->running == NOBODY) return FT_FAIL(error, game->error.kind, "%s", game->error.message);
    if (!ended) drop_contender(job, game, game->running, game->error.message);
    if (!save_contest(path, game, error)) return false;
  }
  return true;
}

// Results hold for one kind of GPU and one problem.
static uint64_t results_digest(const tune_job *job) {
  const options timed = timed_options(job->given, &job->request->key);
  const int64_t sizes[] = {timed.batch,     timed.heads,     timed.kv_heads, timed.q_length,  timed.kv_length,
                           timed.window[0], timed.window[1], timed.chunk,    timed.page_size, timed.splits};
  const uint64_t of_pack = ft_hash(job->pack.file.data, FT_PACK_HEADER_BYTES, job->digest);
  return ft_hash(sizes, sizeof sizes, ft_hash_text(job->gpu.name, of_pack));
}

bool hold_contest(const tune_job *job, contest *game, ft_error *error) {
  contest *shared = shared_memory(sizeof *shared, error);
  if (!shared) return false;
  shared->count = job->count;
  for (int i = 0; i < job->count; i++) shared->at[i].role = role_of(job->contenders[i]);
  const work_path path = path_in_work(job, results_digest(job), "results");
  resume_contest(path.text, shared);
  const bool ok = supervise(job, path.text, shared, error);
  memcpy(game, shared, sizeof *game);
  munmap(shared, sizeof *shared);
  return ok;
}
