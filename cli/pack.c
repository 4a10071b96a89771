#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "cli/commands.h"
#include "cli/compile_pool.h"
#include "cli/output.h"
#include "cli/progress.h"
#include "cli/requests.h"

typedef struct {
  size_t count, distinct_count;
  ft_kernel_list requests;
  ft_build *builds;
  ft_build **distinct;  // keys whose source is the same are compiled once
  ft_entry *entries;
  ft_bytes *cubins;
} pack_job;

static bool add_plain_twins(ft_kernel_list *requests, ft_error *error) {
  for (size_t i = 0, count = requests->count; i < count; i++) {
    ft_request twin = requests->at[i];
    twin.overrides = (ft_overrides){FT_PLAIN_OVERRIDES};
    if (twin.key.pass != FT_MERGE && !ft_add_request(requests, &twin, error)) return false;
  }
  sort_requests(requests);
  return true;
}

static bool begin_job(const options *given, pack_job *job, ft_error *error) {
  if (!gather_requests(given, &job->requests, error)) return false;
  if (!given->no_plain && !add_plain_twins(&job->requests, error)) return false;
  job->count = job->requests.count;
  job->builds = calloc(job->count, sizeof *job->builds);
  job->distinct = calloc(job->count, sizeof(ft_build *));
  job->entries = calloc(job->count, sizeof *job->entries);
  job->cubins = calloc(job->count, sizeof *job->cubins);
  job->distinct_count = 0;
  return (job->builds && job->distinct && job->entries && job->cubins) || FT_OUT_OF_MEMORY(error);
}

static bool generate_all(pack_job *job, ft_error *error) {
  progress stage = begin_progress("generated", job->count);
  for (size_t i = 0; i < job->count; i++) {
    ft_build *build = &job->builds[i];
    const ft_request *request = &job->requests.at[i];
    if (!ft_begin_build(&request->key, request->overrides.text, build, error)) return blame_line(request, error);
    uint32_t twin = 0;
    while (twin < job->distinct_count && strcmp(job->distinct[twin]->source.text, build->source.text) != 0) twin++;
    if (twin == job->distinct_count) job->distinct[job->distinct_count++] = build;
    job->entries[i].cubin = twin;
    report_progress(&stage, i + 1);
  }
  return true;
}

static bool print_plans(const options *given, ft_error *error) {
  ft_kernel_list requests = {0};
  bool ok = gather_requests(given, &requests, error);
  for (size_t i = 0; ok && i < requests.count; i++) {
    ft_rendering plan;
    ok = ft_render(FT_RENDER_PLAN, &requests.at[i].key, requests.at[i].overrides.text, &plan, error);
    if (ok) printf("%s%s", i ? "\n" : "", plan.text);
    ft_free_rendering(&plan);
  }
  free(requests.at);
  return ok;
}

static bool write_pack(const char *name, const destination *to, pack_job *job, ft_error *error) {
  for (size_t i = 0; i < job->distinct_count; i++) job->cubins[i] = job->distinct[i]->cubin;
  for (size_t i = 0; i < job->count; i++) {
    const uint32_t cubin = job->entries[i].cubin;
    job->builds[i].resources = job->distinct[cubin]->resources;
    if (!ft_describe_build(&job->builds[i], cubin, &job->entries[i], error)) return false;
  }
  ft_bytes file = {0};
  const bool ok =
      ft_encode_pack(job->entries, (uint32_t)job->count, job->cubins, (uint32_t)job->distinct_count, &file, error) &&
      write_destination(to, file, error);
  if (ok)
    fprintf(to->kind == TO_STANDARD_OUTPUT ? stderr : stdout, "%s: %zu kernels (%zu distinct), %zu bytes\n", name,
            job->count, job->distinct_count, file.size);
  free(file.data);
  return ok;
}

bool command_pack(const options *given, ft_error *error) {
  if (given->plan) return print_plans(given, error);
  pack_job job = {0};
  destination to;
  const bool ok = choose_destination(given, &to, error) && begin_job(given, &job, error) && ft_get_nvrtc(error) &&
                  generate_all(&job, error) &&
                  compile_in_parallel(job.distinct, job.distinct_count, (size_t)given->jobs, NULL, error) &&
                  write_pack(given->output, &to, &job, error);
  for (size_t i = 0; job.builds && i < job.count; i++) ft_end_build(&job.builds[i]);
  free(job.requests.at);
  free(job.builds);
  free(job.distinct);
  free(job.entries);
  free(job.cubins);
  return ok;
}
