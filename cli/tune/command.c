// `flasht tune`: takes each key through compiling, measuring and the table, while there is time.
#include <stdio.h>
#include <stdlib.h>

#include "cli/commands.h"
#include "cli/gpu.h"
#include "cli/requests.h"
#include "cli/setup.h"
#include "cli/tune/job.h"
#include "generator/render.h"

static bool measure(const tune_job *job, bool *done, ft_error *error) {
  contest *game = malloc(sizeof *game);
  bool ok = game ? hold_contest(job, game, error) : FT_OUT_OF_MEMORY(error);
  const int winner = ok ? find_winner(game) : NOBODY;
  *done = winner != NOBODY;
  if (*done) {
    const char *schedule = job->contenders[winner]->text[FT_SCHEDULE];
    fprintf(stderr, "  chose %s\n  %s\n", schedule, game->summary);
    ok = put_row(job->given->output, &job->request->key, schedule, game->summary, error);
  }
  free(game);
  return ok;
}

static bool tune_key(tune_job job, bool *done, ft_error *error) {
  bool ok = open_candidates(&job, error);
  *done = job.count > 0;
  if (ok && *done && !job.given->compile_only) ok = measure(&job, done, error);
  ft_close_pack(&job.pack);
  return ok;
}

static bool print_candidates(const ft_request *request, ft_error *error) {
  ft_rendering list;
  if (!ft_render(FT_RENDER_CANDIDATES, &request->key, request->overrides.text, &list, error)) return false;
  printf("%s\n%s\n", ft_format_key(&request->key).text, list.text);
  ft_free_rendering(&list);
  return true;
}

// Finding out after an hour's work would waste it.
static bool check_request(const tune_job *job, const ft_request *request, ft_error *error) {
  const options timed = timed_options(job->given, &request->key);
  flasht_problem problem;
  if (job->gpu.arch && job->gpu.arch != request->key.arch)
    return FT_FAIL(error, FT_UNSUPPORTED, "'%s' is not for this GPU: use --arch sm_%d, or --compile-only",
                   ft_format_key(&request->key).text, job->gpu.arch);
  return ft_check_plan(&request->key, request->overrides.text, error) &&
         problem_from_options(&timed, &problem, error) &&
         ((problem.batch > 0 && problem.heads > 0 && problem.q_length > 0 && problem.kv_length > 0) ||
          FT_FAIL(error, FT_INVALID, "an empty problem cannot be timed"));
}

// Lengths on the command line settle the shape class. A merge has no schedule.
static bool gather_keys(const tune_job *job, ft_kernel_list *requests, ft_error *error) {
  options asked = *job->given;
  if (job->gpu.arch && !asked.archs.count && !asked.list) asked.archs = (int_list){{job->gpu.arch}, 1};
  if (!asked.shapes.count && (asked.q_length != FLASHT_AUTO || asked.kv_length != FLASHT_AUTO)) {
    const ft_key key = first_key(&asked);
    const options timed = timed_options(&asked, &key);
    const flasht_problem sizes = {.q_length = timed.q_length, .kv_length = timed.kv_length};
    asked.shapes = (int_list){{(int)ft_shape_of(&sizes)}, 1};
  }
  if (!gather_requests(&asked, requests, error)) return false;
  size_t kept = 0;
  for (size_t i = 0; i < requests->count; i++) {
    if (requests->at[i].key.pass == FT_MERGE) continue;
    if (!check_request(job, &requests->at[i], error)) return blame_line(&asked, &requests->at[i], error);
    requests->at[kept++] = requests->at[i];
  }
  requests->count = kept;
  return kept > 0 || FT_FAIL(error, FT_INVALID, "a merge has no schedule to tune");
}

static bool tune_keys(tune_job job, const ft_kernel_list *requests, ft_error *error) {
  const options *given = job.given;
  size_t finished = 0;
  for (size_t i = 0; i < requests->count; i++) {
    bool done = false;
    job.request = &requests->at[i];
    const ft_key_text key = ft_format_key(&job.request->key);
    fprintf(stderr, "key %zu of %zu: %s\n", i + 1, requests->count, key.text);
    if (!tune_key(job, &done, error)) return FT_FAIL(error, error->kind, "%s: %s", key.text, error->message);
    if (!done) break;
    finished++;
  }
  printf("%s: %zu of %zu keys %s\n", given->compile_only ? job.directory : given->output, finished, requests->count,
         given->compile_only ? "compiled" : "tuned");
  if (finished < requests->count)
    printf("The budget of %g s is spent. Run the same command again to go on, or raise --budget.\n", given->budget);
  return true;
}

bool command_tune(const options *given, ft_error *error) {
  char directory[PATH_MAX] = "";
  if (given->work) snprintf(directory, sizeof directory, "%s", given->work);
  else if (given->output) snprintf(directory, sizeof directory, "%s.work", given->output);
  tune_job job = {.given = given, .directory = directory, .deadline = seconds_now() + given->budget};
  const bool measures = !given->plan && !given->compile_only;
  if (!given->plan && !given->output && (measures || !given->work))
    return FT_FAIL(error, FT_INVALID, "tune needs -o FILE, the table to write or add to");
  if (measures && !(check_output(given->output, error) && check_table(given->output, error))) return false;
  if (measures && !identify_gpu(&job.gpu, error))
    return FT_FAIL(error, error->kind, "%s; to measure on another machine, use --compile-only", error->message);
  ft_kernel_list requests = {0};
  bool ok = gather_keys(&job, &requests, error);
  for (size_t i = 0; ok && given->plan && i < requests.count; i++) ok = print_candidates(&requests.at[i], error);
  if (!given->plan) ok = ok && ft_make_directories(directory, error) && tune_keys(job, &requests, error);
  free(requests.at);
  return ok;
}
