#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "cli/commands.h"
#include "cli/compile_pool.h"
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
    const ft_request twin = {requests->at[i].key, {FT_PLAIN_OVERRIDES}, requests->at[i].line};
    if (twin.key.pass != FT_MERGE && !ft_add_request(requests, &twin, error)) return false;
  }
  sort_requests(requests);
  return true;
}

static bool begin_job(const options *given, pack_job *job, ft_error *error) {
  if (!gather_requests(given, &job->requests, error)) return false;
  if (!given->no_plain && !given->plan && !add_plain_twins(&job->requests, error)) return false;
  job->count = job->requests.count;
  job->builds = calloc(job->count, sizeof *job->builds);
  job->distinct = calloc(job->count, sizeof(ft_build *));
  job->entries = calloc(job->count, sizeof *job->entries);
  job->cubins = calloc(job->count, sizeof *job->cubins);
  job->distinct_count = 0;
  return (job->builds && job->distinct && job->entries && job->cubins) || FT_OUT_OF_MEMORY(error);
}

static bool plan_all(const options *given, pack_job *job, ft_error *error) {
  for (size_t i = 0; i < job->count; i++) {
    ft_build *build = &job->builds[i];
    const ft_request *request = &job->requests.at[i];
    if (!ft_begin_build(&request->key, request->overrides.text, build, error)) return blame_line(given, request, error);
    uint32_t twin = 0;
    while (twin < job->distinct_count && strcmp(job->distinct[twin]->source.text, build->source.text) != 0) twin++;
    if (twin == job->distinct_count) job->distinct[job->distinct_count++] = build;
    job->entries[i].cubin = twin;
  }
  return true;
}

static bool print_plans(const pack_job *job, ft_error *error) {
  for (size_t i = 0; i < job->count; i++) {
    ft_rendering plan;
    if (!ft_render(FT_RENDER_PLAN, &job->requests.at[i].key, job->requests.at[i].overrides.text, &plan, error))
      return false;
    printf("%s%s", i ? "\n" : "", plan.text);
    ft_free_rendering(&plan);
  }
  return true;
}

static bool write_pack(const char *path, pack_job *job, ft_error *error) {
  for (size_t i = 0; i < job->distinct_count; i++) job->cubins[i] = job->distinct[i]->cubin;
  for (size_t i = 0; i < job->count; i++) {
    const uint32_t cubin = job->entries[i].cubin;
    job->builds[i].resources = job->distinct[cubin]->resources;
    if (!ft_describe_build(&job->builds[i], cubin, &job->entries[i], error)) return false;
  }
  ft_bytes file = {0};
  const bool ok =
      ft_encode_pack(job->entries, (uint32_t)job->count, job->cubins, (uint32_t)job->distinct_count, &file, error) &&
      ft_write_file(path, file, error);
  if (ok) printf("%s: %zu kernels (%zu distinct), %zu bytes\n", path, job->count, job->distinct_count, file.size);
  free(file.data);
  return ok;
}

bool command_pack(const options *given, ft_error *error) {
  pack_job job = {0};
  bool ok = begin_job(given, &job, error) && plan_all(given, &job, error);
  if (given->plan) {
    ok = ok && print_plans(&job, error);
  } else {
    ok = ok && check_output(given->output, error) &&
         compile_in_parallel(job.distinct, job.distinct_count, (size_t)given->jobs, NULL, error) &&
         write_pack(given->output, &job, error);
  }
  for (size_t i = 0; job.builds && i < job.count; i++) ft_end_build(&job.builds[i]);
  free(job.requests.at);
  free(job.builds);
  free(job.distinct);
  free(job.entries);
  free(job.cubins);
  return ok;
}
