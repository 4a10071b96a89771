#include <errno.h>
#include <libgen.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "cli/commands.h"
#include "cli/compile_pool.h"
#include "generator/kernel_list.h"

typedef struct {
  size_t count, distinct_count;
  ft_kernel_list requests;
  ft_build *builds;
  ft_build **distinct;  // keys whose source is the same are compiled once
  ft_entry *entries;
  ft_bytes *cubins;
} pack_job;

static int_list or_default(int_list list, int_list fallback) { return list.count ? list : fallback; }

static int next_digit(size_t *index, const int_list *list) {
  const int value = list->values[*index % (size_t)list->count];
  *index /= (size_t)list->count;
  return value;
}

static bool request_combinations(const options *given, ft_kernel_list *requests, ft_error *error) {
  enum { SAME_AS_HEAD_DIM = -1 };
  const ft_key defaults = first_key(given);
  const int_list archs = or_default(given->archs, (int_list){{defaults.arch}, 1});
  const int_list dtypes = or_default(given->dtypes, (int_list){{defaults.dtype}, 1});
  const int_list head_dims = or_default(given->head_dims, (int_list){{defaults.head_dim}, 1});
  const int_list value_dims = or_default(given->value_dims, (int_list){{SAME_AS_HEAD_DIM}, 1});
  const bool bounded_on_the_right = given->window[1] >= 0;  // which takes the causal kernel either way
  const int_list masks = bounded_on_the_right ? (int_list){{1}, 1} : or_default(given->masks, (int_list){{0, 1}, 2});
  const int_list shapes = or_default(given->shapes, (int_list){{FT_SHAPE_LONG, FT_SHAPE_SHORT, FT_SHAPE_DECODE}, 3});
  const int_list passes = or_default(given->passes, (int_list){{FT_FORWARD}, 1});
  const int count =
      passes.count * archs.count * dtypes.count * head_dims.count * value_dims.count * masks.count * shapes.count;

  for (size_t i = 0; i < (size_t)count; i++) {
    size_t index = i;
    ft_request request = {.overrides = given->overrides};
    ft_key *key = &request.key;
    *key = defaults;
    key->shape = next_digit(&index, &shapes);
    key->causal = next_digit(&index, &masks);
    key->value_dim = next_digit(&index, &value_dims);
    key->head_dim = next_digit(&index, &head_dims);
    key->dtype = next_digit(&index, &dtypes);
    key->arch = next_digit(&index, &archs);
    key->pass = next_digit(&index, &passes);
    if (key->value_dim == SAME_AS_HEAD_DIM) key->value_dim = key->head_dim;
    *key = ft_essential_key(*key);
    if (!ft_add_request(requests, &request, error)) return false;
  }
  return true;
}

static bool request_listed(const options *given, ft_kernel_list *requests, ft_error *error) {
  for (int i = 0; i == 0 || i < given->archs.count; i++) {
    const size_t first = requests->count;
    if (!ft_read_kernel_list(given->list, requests, error)) return false;
    for (size_t at = first; given->archs.count && at < requests->count; at++)
      requests->at[at].key.arch = given->archs.values[i];
  }
  return requests->count > 0 ||
         FT_FAIL(error, FT_INVALID, "%s names no kernel: run a workload with FLASHT_RECORD set to it", given->list);
}

static int in_pack_order(const void *first, const void *second) {
  const ft_request *a = first, *b = second;
  const int by_key = strcmp(ft_format_key(&a->key).text, ft_format_key(&b->key).text);
  return by_key ? by_key : strcmp(a->overrides.text, b->overrides.text);
}

// Sorted, so that the order of the options or the lines leaves no trace in the pack.
static bool begin_job(const options *given, pack_job *job, ft_error *error) {
  if (!(given->list ? request_listed : request_combinations)(given, &job->requests, error)) return false;
  ft_request *requests = job->requests.at;
  if (!requests) return FT_FAIL(error, FT_INVALID, "there is no kernel to build");
  qsort(requests, job->requests.count, sizeof *requests, in_pack_order);
  job->count = 1;
  job->distinct_count = 0;
  for (size_t i = 1; i < job->requests.count; i++)
    if (in_pack_order(&requests[i], &requests[job->count - 1]) != 0) requests[job->count++] = requests[i];
  job->builds = calloc(job->count, sizeof *job->builds);
  job->distinct = calloc(job->count, sizeof(ft_build *));
  job->entries = calloc(job->count, sizeof *job->entries);
  job->cubins = calloc(job->count, sizeof *job->cubins);
  return (job->builds && job->distinct && job->entries && job->cubins) || FT_OUT_OF_MEMORY(error);
}

static bool plan_all(const options *given, pack_job *job, ft_error *error) {
  for (size_t i = 0; i < job->count; i++) {
    ft_build *build = &job->builds[i];
    const ft_request *request = &job->requests.at[i];
    if (!ft_begin_build(&request->key, request->overrides.text, build, error))
      return request->line &&
             FT_FAIL(error, error->kind, "%s, line %d: %s", given->list, request->line, error->message);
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
    if (!ft_render(FT_RENDER_PLAN, job->builds[i].key.text, job->requests.at[i].overrides.text, &plan, error))
      return false;
    printf("%s%s", i ? "\n" : "", plan.text);
    ft_free_rendering(&plan);
  }
  return true;
}

// Finding out after the compiling would waste it.
static bool check_output(const char *path, ft_error *error) {
  if (!path || !*path) return FT_FAIL(error, FT_INVALID, "pack needs -o FILE");
  if (ft_is_directory(path)) return FT_FAIL(error, FT_INVALID, "cannot write %s: it is a directory", path);
  char copy[PATH_MAX];
  snprintf(copy, sizeof copy, "%s", path);
  return access(path, W_OK) == 0 || access(dirname(copy), W_OK) == 0 ||
         FT_FAIL(error, FT_SYSTEM, "cannot write %s: %s", path, strerror(errno));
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
         compile_in_parallel(job.distinct, job.distinct_count, (size_t)given->jobs, error) &&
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
