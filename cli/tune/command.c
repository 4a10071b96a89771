// `flasht tune`: takes each key through compiling, measuring and the table, while there is time.
#include <stdio.h>
#include <stdlib.h>

#include "check/gpu.h"
#include "cli/commands.h"
#include "cli/output.h"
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
    for (int i = 0; ok && i < job->count; i++)
      if (game->at[i].role == CURRENT)
        ok = drop_beaten_row(job->table, &job->request->key, job->contenders[i]->text[FT_SCHEDULE], schedule, error);
    ok = ok && put_row(job->table, &job->request->key, schedule, game->summary, error);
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

static bool print_candidates(const options *given, const ft_request *request, ft_error *error) {
  ft_rendering list;
  if (!ft_render(FT_RENDER_CANDIDATES, &request->key, request->overrides.text, &list, error)) return false;
  const char *end = list.text;
  for (int64_t i = 0; *end && i < given->candidates; i++) end = ft_next_line(end);
  printf("%s\n%.*s\n", ft_format_key(&request->key).text, (int)(end - list.text), list.text);
  ft_free_rendering(&list);
  return true;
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

static bool choose_table(const options *given, destination *table, ft_error *error) {
  if (!choose_destination(given, table, error)) return false;
  if (table->kind != TO_FILE)
    return FT_FAIL(error, FT_INVALID,
                   "cannot write %s: tune adds to a table row by row, so -o must name a regular file", given->output);
  return check_table(table->path, error);
}

static bool open_work_directory(const tune_job *job, ft_error *error) {
  if (!ft_make_directories(job->directory, error)) return false;
  if (ft_is_directory(job->table)) return FT_FAIL(error, FT_INVALID, "--work needs another place than -o");
  return ft_can_create_beside(path_in_work(job, 0, "").text) || ft_fail_with_errno(error, "write in", job->directory);
}

bool command_tune(const options *given, ft_error *error) {
  const bool measures = !given->plan && !given->compile_only;
  if (!given->plan && !given->output && (measures || !given->work))
    return FT_FAIL(error, FT_INVALID, "tune needs -o FILE, the table to write or add to");
  // On the machine that only compiles, -o still names the work directory, and so it too must be fit for a table.
  destination table = {0};
  if ((measures || (!given->plan && !given->work)) && !choose_table(given, &table, error)) return false;
  char beside_table[PATH_MAX + 8];
  snprintf(beside_table, sizeof beside_table, "%s.work", given->output ? given->output : "");
  tune_job job = {.given = given,
                  .table = table.path,
                  .directory = given->work ? given->work : beside_table,
                  .deadline = seconds_now() + given->budget};
  if (measures && !identify_gpu(&job.gpu, error))
    return FT_FAIL(error, error->kind, "%s; to measure on another machine, use --compile-only", error->message);
  ft_kernel_list requests = {0};
  bool ok = gather_keys(&job, &requests, error);
  for (size_t i = 0; ok && given->plan && i < requests.count; i++) ok = print_candidates(given, &requests.at[i], error);
  if (!given->plan) ok = ok && open_work_directory(&job, error) && tune_keys(job, &requests, error);
  free(requests.at);
  return ok;
}
