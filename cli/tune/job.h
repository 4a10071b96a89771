// The tuning of one key, as its stages see it.
#ifndef FLASHT_TUNE_JOB_H
#define FLASHT_TUNE_JOB_H

#include <limits.h>

#include "cli/child.h"
#include "cli/options.h"
#include "cli/tune/contest.h"
#include "generator/kernel_list.h"
#include "generator/pack.h"

typedef struct {
  char text[PATH_MAX + 64];
} work_path;

typedef struct {
  const options *given;
  const ft_request *request;
  const char *table, *directory;
  double deadline;  // by seconds_now
  gpu_identity gpu;
  uint64_t digest;  // of all that the candidates depend on
  ft_pack pack;
  const ft_entry *contenders[MAX_CONTENDERS];
  int count;
  const ft_entry *forward;  // makes the inputs of a backward pass
} tune_job;

// keys.c. Gives at least one. Free `requests->at` whether or not this succeeds.
bool gather_keys(const tune_job *job, ft_kernel_list *requests, ft_error *error);

// candidates.c. Opens the job's pack, and first compiles it if need be. It stays empty if the time runs out.
bool open_candidates(tune_job *job, ft_error *error);
contender_role role_of(const ft_entry *entry);
work_path path_in_work(const tune_job *job, uint64_t digest, const char *extension);

// supervise.c. Leaves `game` with no winner if the time runs out.
bool hold_contest(const tune_job *job, contest *game, ft_error *error);

// trials.c, in a child process. A failure while game->running names a contender is that contender's.
bool run_trials(const tune_job *job, contest *game, ft_error *error);
void drop_contender(const tune_job *job, contest *game, int which, const char *reason);

// problems.c. What the key is timed on, and a small problem with awkward lengths to check it on.
options timed_options(const options *given, const ft_key *key);
options checked_options(const options *timed);

// table.c. Replaces or adds one row, and leaves every other byte as it is.
bool check_table(const char *path, ft_error *error);
bool put_row(const char *path, const ft_key *key, const char *schedule, const char *comment, ft_error *error);
// A row of another family than the winner's would stay in force.
bool drop_beaten_row(const char *path, const ft_key *key, const char *beaten, const char *winner, ft_error *error);

#endif
