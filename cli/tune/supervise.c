// Runs the trials in a child process, and starts another when a kernel faults or hangs.
#include <signal.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/wait.h>
#include <unistd.h>

#include "check/gpu.h"
#include "cli/tune/job.h"
#include "generator/hash.h"

enum { POLL_MICROSECONDS = 5000 };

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

// Results hold for one kind of GPU, one problem and one idea of a hang.
static uint64_t results_digest(const tune_job *job) {
  const options timed = timed_options(job->given, &job->request->key);
  const int64_t sizes[] = {timed.batch,     timed.heads,     timed.kv_heads, timed.q_length,  timed.kv_length,
                           timed.window[0], timed.window[1], timed.chunk,    timed.page_size, timed.top_left};
  const double values[] = {timed.softcap, timed.dropout, timed.timeout};
  const uint64_t of_pack = ft_hash(job->pack.file.data, FT_PACK_HEADER_BYTES, job->digest);
  return ft_hash(sizes, sizeof sizes, ft_hash(values, sizeof values, ft_hash_text(job->gpu.name, of_pack)));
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
