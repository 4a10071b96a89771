// Checks a key's candidates on the GPU, and times those that are right in alternation.
#include <math.h>
#include <stdio.h>
#include <stdlib.h>
#include <unistd.h>

#include "check/gradient_reference.h"
#include "check/reference.h"
#include "cli/setup.h"
#include "cli/tune/job.h"

static const double CHECK_BUDGET = 2e7, FINAL_CHECK_BUDGET = 2e8;  // multiply-adds of the reference
// Short bursts between rests keep the card under its power limit, where its clock is steady.
static const double BURST_SECONDS = 0.0015, REST_OVER_BURST = 4, LONGEST_REST = 0.05, SHORTEST_CALL = 1e-6;
static const double WITHIN_REACH = 1.05;  // of the fastest, after one sample
enum { HEAT_SAMPLES = 3, FINALISTS = 3 };

typedef struct {
  const tune_job *job;
  contest *game;
  const ft_device *device;
  ft_kernel kernels[MAX_CONTENDERS], forward;
  workload work;
  void *start, *end;  // events
  int calls;          // in a burst
} trials;

void drop_contender(const tune_job *job, contest *game, int which, const char *reason) {
  game->at[which].standing = DROPPED;
  fprintf(stderr, "  dropped %s: %s\n", job->contenders[which]->text[FT_SCHEDULE], reason);
}

static bool has_time(const trials *on) { return seconds_now() < on->job->deadline; }

static bool set_up(trials *on, const options *sizes, ft_error *error) {
  flasht_problem problem;
  free_workload(&on->work);
  if (!problem_from_options(sizes, &problem, error) ||
      !create_workload(&problem, (uint64_t)sizes->seed, &on->work, error))
    return false;
  on->work.kernels[FLASHT_FORWARD] = &on->forward;
  return true;
}

static bool load(trials *on, const ft_entry *entry, ft_kernel *kernel, ft_error *error) {
  return ft_load_kernel(on->device, &on->job->pack, entry, "pack", kernel, error);
}

// Until end_turn, whatever goes wrong is this contender's fault.
static void begin_turn(trials *on, int which) {
  on->work.kernels[on->work.problem.pass] = &on->kernels[which];
  on->game->launches++;
  on->game->running = which;
}

static void end_turn(trials *on) { on->game->running = NOBODY; }

static bool check(trials *on, int which, double budget, ft_error *error) {
  const bool backward = on->work.problem.pass == FLASHT_BACKWARD;
  if (backward) thin_gradients(&on->work, budget);
  begin_turn(on, which);
  if (!run_workload(&on->work, error)) return false;
  end_turn(on);
  ft_error wrong;
  accuracy of_output;
  gradient_accuracy of_gradients;
  on->game->at[which].standing = RIGHT;
  if (backward ? check_gradients(&on->work, &of_gradients, &wrong)
               : check_accuracy(&on->work, budget, &of_output, &wrong))
    return true;
  if (wrong.kind == FT_SYSTEM) return FT_FAIL(error, wrong.kind, "%s", wrong.message);
  drop_contender(on->job, on->game, which, wrong.message);
  return true;
}

static bool mark(void *event, ft_error *error) {
  return ft_check_cuda(gpu.cuEventRecord(event, NULL), "time the kernel", error);
}

// An untimed call goes first: it wakes the card, and keeps it busy while the others are queued.
static bool time_burst(trials *on, int which, double *seconds, ft_error *error) {
  float milliseconds = 0;
  begin_turn(on, which);
  bool ok = fit_workspace(&on->work, error) && launch_workload(&on->work, error) && mark(on->start, error);
  for (int i = 0; ok && i < on->calls; i++) ok = launch_workload(&on->work, error);
  if (!ok || !mark(on->end, error) || !await_gpu(error) ||
      !ft_check_cuda(gpu.cuEventElapsedTime(&milliseconds, on->start, on->end), "time the kernel", error))
    return false;
  end_turn(on);
  *seconds = fmax(milliseconds / 1e3 / on->calls, SHORTEST_CALL);
  usleep((useconds_t)(1e6 * fmin(REST_OVER_BURST * *seconds * (on->calls + 1), LONGEST_REST)));
  return true;
}

// Fills the GPU's buffers, and finds how many calls make a burst.
static bool warm_up(trials *on, int which, ft_error *error) {
  double seconds = 0;
  on->calls = 1;
  if (!ft_check_cuda(gpu.cuEventCreate(&on->start, 0), "make an event", error) ||
      !ft_check_cuda(gpu.cuEventCreate(&on->end, 0), "make an event", error))
    return false;
  begin_turn(on, which);
  if (!run_workload(&on->work, error) || !time_burst(on, which, &seconds, error)) return false;
  on->calls = (int)fmax(round(BURST_SECONDS / seconds), 1);
  return time_burst(on, which, &seconds, error);
}

// Those that `takes_part` leaves out lose their samples. So do the others, or a lucky one would count twice.
static bool time_rounds(trials *on, const bool *takes_part, int rounds, ft_error *error) {
  contest *game = on->game;
  for (int i = 0; i < game->count; i++) game->at[i].samples = 0;
  for (int round = 0; round < rounds; round++)
    for (int i = 0; i < game->count && has_time(on); i++)
      if (takes_part[i] && !time_burst(on, i, &game->at[i].seconds[game->at[i].samples++], error)) return false;
  return true;
}

// The best of each role always go on, since the winner must beat them.
static void select_the_best(const contest *game, int most, bool *takes_part) {
  const int leader = fastest(game, ROLE_COUNT);
  for (int i = 0; i < game->count; i++) {
    const contender *one = &game->at[i];
    if (one->samples == 0) {
      takes_part[i] = false;
      continue;
    }
    int ahead = 0;
    for (const contender *other = game->at; other < game->at + game->count; other++)
      ahead += other->samples > 0 && median_seconds(other) < median_seconds(one);
    takes_part[i] = i == fastest(game, one->role) ||
                    (ahead < most && median_seconds(one) < WITHIN_REACH * median_seconds(&game->at[leader]));
  }
}

static bool time_all(trials *on, ft_error *error) {
  bool takes_part[MAX_CONTENDERS] = {false};
  int first = NOBODY;
  for (int i = on->game->count - 1; i >= 0; i--) {
    takes_part[i] = on->game->at[i].standing == RIGHT;
    if (takes_part[i]) first = i;
  }
  if (first == NOBODY)
    return FT_FAIL(error, FT_NO_KERNEL, "every candidate was dropped; to try them again, delete %s",
                   on->job->directory);
  if (!warm_up(on, first, error) || !time_rounds(on, takes_part, 1, error)) return false;
  select_the_best(on->game, MAX_CONTENDERS, takes_part);
  if (!time_rounds(on, takes_part, HEAT_SAMPLES, error)) return false;
  select_the_best(on->game, FINALISTS, takes_part);
  return time_rounds(on, takes_part, MAX_SAMPLES, error);
}

static void summarize(const trials *on, int winner) {
  contest *game = on->game;
  const double seconds = median_seconds(&game->at[winner]);
  int length = snprintf(game->summary, sizeof game->summary, "%s: %.4g us", on->job->gpu.name, 1e6 * seconds);
  static const contender_role BASELINES[] = {PLAIN, DERIVED};
  for (size_t i = 0; i < FT_COUNT(BASELINES); i++) {
    const contender_role role = BASELINES[i];
    const int other = fastest(game, role);
    if (other != NOBODY)
      length += snprintf(game->summary + length, sizeof game->summary - (size_t)length, ", %.3f x %s",
                         median_seconds(&game->at[other]) / seconds, ROLE_NAMES[role]);
  }
}

// The small problem gave no CTA a second block, so the winner is checked on the large one too.
static bool crown(trials *on, ft_error *error) {
  for (int winner; (winner = choose_winner(on->game)) != NOBODY;) {
    if (!check(on, winner, FINAL_CHECK_BUDGET, error)) return false;
    if (on->game->at[winner].standing == DROPPED) continue;
    summarize(on, winner);
    on->game->at[winner].standing = WINNER;
    return true;
  }
  return FT_FAIL(error, FT_NO_KERNEL, "no finalist was right on the timed problem");
}

static void print_finalists(const trials *on) {
  for (int i = 0; i < on->game->count; i++) {
    const contender *one = &on->game->at[i];
    if (one->samples > 0)
      fprintf(stderr, "  %9.4g us  %-7s  %s\n", 1e6 * median_seconds(one), ROLE_NAMES[one->role],
              on->kernels[i].schedule);
  }
}

bool run_trials(const tune_job *job, contest *game, ft_error *error) {
  static trials on;  // lasts as long as this process, as its kernels do
  on = (trials){.job = job, .game = game, .device = open_gpu(FLASHT_AUTO, error)};
  const options timed = timed_options(job->given, &job->request->key), small = checked_options(&timed);
  if (!on.device || (job->forward && !load(&on, job->forward, &on.forward, error)) || !set_up(&on, &small, error))
    return false;
  fprintf(stderr, "  checking and timing %d candidates\n", game->count);
  for (int i = 0; i < game->count && has_time(&on); i++) {
    const contender_standing standing = game->at[i].standing;
    if (standing != DROPPED && !load(&on, job->contenders[i], &on.kernels[i], error)) return false;
    if (standing == UNCHECKED && !check(&on, i, CHECK_BUDGET, error)) return false;
  }
  if (has_time(&on) && !(set_up(&on, &timed, error) && time_all(&on, error))) return false;
  if (!has_time(&on)) return true;
  print_finalists(&on);
  return crown(&on, error);
}
