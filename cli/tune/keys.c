// Chooses the keys to tune.
#include <stdio.h>
#include <stdlib.h>

#include "cli/requests.h"
#include "cli/setup.h"
#include "cli/tune/job.h"
#include "generator/render.h"
#include "generator/tuning.h"

// Finding out after an hour's work would waste it.
static bool check_request(const tune_job *job, const ft_request *request, ft_error *error) {
  const options timed = timed_options(job->given, &request->key);
  flasht_problem problem;
  if (job->gpu.arch && job->gpu.arch != request->key.arch)
    return FT_FAIL(error, FT_UNSUPPORTED, "'%s' is not for this GPU: use --arch sm_%d, or --compile-only",
                   ft_format_key(&request->key).text, job->gpu.arch);
  return problem_from_options(&timed, &problem, error) &&
         ((problem.batch > 0 && problem.heads > 0 && problem.q_length > 0 && problem.kv_length > 0) ||
          FT_FAIL(error, FT_INVALID, "an empty problem cannot be timed"));
}

// The row that a request would give if nothing beat its first schedule.
static bool foresee_row(const ft_request *request, ft_request *row, ft_error *error) {
  ft_rendering plan;
  *row = *request;
  const bool ok = ft_render(FT_RENDER_PLAN, &request->key, request->overrides.text, &plan, error) &&
                  ft_parse_overrides(plan.schedule, &row->overrides, error);
  ft_free_rendering(&plan);
  return ok;
}

// Why a row must not be written, or NULL.
static const char *objection_to(const ft_request *row, const ft_kernel_list *earlier) {
  if (row->key.pass == FT_MERGE) return "a merge has no schedule to tune";
  if (ft_is_inexact(row->overrides.text)) return "tensor_share is inexact, and a row serves calls that ask for nothing";
  for (size_t i = 0; i < earlier->count; i++)
    if (ft_rows_clash(row, &earlier->at[i])) return "a table has one row for each key and family";
  return NULL;
}

static bool keep_tunable(const tune_job *job, ft_kernel_list *requests, ft_error *error) {
  ft_kernel_list rows = {0};
  bool ok = true;
  for (size_t i = 0; ok && i < requests->count; i++) {
    const ft_request request = requests->at[i];
    ft_request row;
    ok = foresee_row(&request, &row, error);
    const char *objection = ok ? objection_to(&row, &rows) : NULL;
    if (objection) {
      fprintf(stderr, "left out '%s%s%s': %s\n", ft_format_key(&request.key).text, *request.overrides.text ? " ; " : "",
              request.overrides.text, objection);
      continue;
    }
    requests->at[rows.count] = request;
    ok = (ok && check_request(job, &request, error) && ft_add_request(&rows, &row, error)) ||
         blame_line(&request, error);
  }
  requests->count = rows.count;
  free(rows.at);
  return ok && (requests->count > 0 || FT_FAIL(error, FT_INVALID, "no key is left to tune"));
}

// Lengths on the command line settle the shape class.
bool gather_keys(const tune_job *job, ft_kernel_list *requests, ft_error *error) {
  options asked = *job->given;
  if (job->gpu.arch && !asked.archs.count && !asked.list_count) asked.archs = (int_list){{job->gpu.arch}, 1};
  if (!asked.shapes.count && (asked.q_length != FLASHT_AUTO || asked.kv_length != FLASHT_AUTO)) {
    const ft_key key = first_key(&asked);
    const options timed = timed_options(&asked, &key);
    const flasht_problem sizes = {.q_length = timed.q_length, .kv_length = timed.kv_length};
    asked.shapes = (int_list){{(int)ft_shape_of(&sizes)}, 1};
  }
  return gather_requests(&asked, requests, error) && keep_tunable(job, requests, error);
}
