// Compiles a key's candidates into a pack in the work directory.
#include <inttypes.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "check/gpu.h"
#include "cli/compile_pool.h"
#include "cli/tune/job.h"
#include "generator/hash.h"
#include "generator/templates.h"
#include "generator/tuning.h"
#include "runtime/tensors.h"

typedef struct {
  ft_build build;
  char role[32];  // as the entry's overrides
  ft_pack compiled;
} candidate;

typedef struct {
  const tune_job *job;
  ft_rendering list;
  candidate at[MAX_CONTENDERS + 1];
  size_t count;
  bool out_of_time;
} batch;

work_path path_in_work(const tune_job *job, uint64_t digest, const char *extension) {
  work_path path;
  snprintf(path.text, sizeof path.text, "%s/%016" PRIx64 ".%s", job->directory, digest, extension);
  return path;
}

static contender_role read_role(const char *pair) {
  const char *name = strchr(pair, '=');
  contender_role role = 0;
  while (role < OTHER && !(name && strcmp(name + 1, ROLE_NAMES[role]) == 0)) role++;
  return role;
}

contender_role role_of(const ft_entry *entry) { return read_role(entry->text[FT_OVERRIDES]); }

// Named by the source, so that shape classes share them, and they outlive edits that leave them as they are.
static work_path kernel_path(const tune_job *job, const ft_build *build) {
  const ft_rendering *source = &build->source;
  return path_in_work(job, ft_hash_text(source->text, ft_hash_text(source->target, 0)), "kernel");
}

static bool add_candidate(batch *all, const ft_key *key, const char *role, const char *schedule, ft_error *error) {
  candidate *next = &all->at[all->count++];
  snprintf(next->role, sizeof next->role, "role=%s", role);
  const bool ok = ft_begin_build(key, schedule, &next->build, error);
  next->build.overrides = next->role;
  return ok;
}

// The templates give one to a line: its role, and then its schedule.
static bool list_candidates(batch *all, ft_error *error) {
  const ft_request *request = all->job->request;
  const size_t most = (size_t)ft_at_most(all->job->given->candidates, MAX_CONTENDERS);
  if (!ft_render(FT_RENDER_CANDIDATES, &request->key, request->overrides.text, &all->list, error)) return false;
  char *rest = NULL;
  for (char *line = strtok_r(all->list.text, "\n", &rest); line && all->count < most;
       line = strtok_r(NULL, "\n", &rest)) {
    const char *role = strsep(&line, " ");
    if (!add_candidate(all, &request->key, role, line ? line : "", error)) return false;
  }
  ft_key forward = request->key;
  forward.pass = FT_FORWARD;
  forward = ft_essential_key(forward);
  return request->key.pass == FT_FORWARD || add_candidate(all, &forward, ROLE_NAMES[DERIVED], "start=derived", error);
}

static bool keep_kernel(ft_build *build, const ft_error *failure, void *context, ft_error *error) {
  batch *all = context;
  ft_entry entry;
  ft_bytes file = {0};
  if (failure && read_role(build->overrides) == PLAIN) return FT_FAIL(error, failure->kind, "%s", failure->message);
  if (failure) fprintf(stderr, "  dropped %s: %s\n", build->source.schedule, failure->message);
  const bool ok = failure || (ft_describe_build(build, 0, &entry, error) &&
                              ft_encode_pack(&entry, 1, &build->cubin, 1, &file, error) &&
                              ft_write_file(kernel_path(all->job, build).text, file, error));
  free(file.data);
  all->out_of_time = ok && seconds_now() > all->job->deadline;
  return ok && !all->out_of_time;
}

static bool open_kernel(const tune_job *job, candidate *which) {
  ft_error ignored;
  return which->compiled.entry_count == 1 ||
         (ft_read_pack(kernel_path(job, &which->build).text, &which->compiled, &ignored) &&
          which->compiled.entry_count == 1);
}

static bool compile_the_missing(batch *all, ft_error *error) {
  ft_build *missing[FT_COUNT(all->at)];
  size_t count = 0;
  for (size_t i = 0; i < all->count; i++)
    if (!open_kernel(all->job, &all->at[i])) missing[count++] = &all->at[i].build;
  const compile_listener listener = {keep_kernel, all};
  return count == 0 || compile_in_parallel(missing, count, (size_t)all->job->given->jobs, &listener, error) ||
         all->out_of_time;
}

static long resource(const candidate *which, const char *name) {
  const char *pair = strstr(which->compiled.entries[0].text[FT_RESOURCES], name);
  return pair ? strtol(pair + strlen(name), NULL, 10) : 0;
}

// Some kernels spill a few words outside the main loop at their best. The derived schedule shows how many.
static long tolerated_spill(batch *all) {
  long bytes = 0;
  for (size_t i = 0; i < all->count; i++) {
    candidate *which = &all->at[i];
    if (strcmp(which->build.key.text, all->at[0].build.key.text) == 0 && open_kernel(all->job, which) &&
        (read_role(which->role) == PLAIN || read_role(which->role) == DERIVED))
      bytes = resource(which, "spill_bytes=");
  }
  return bytes;
}

static bool write_survivors(batch *all, const char *path, ft_error *error) {
  ft_entry entries[FT_COUNT(all->at)];
  ft_bytes cubins[FT_COUNT(all->at)], file = {0};
  const long tolerated = tolerated_spill(all);
  uint32_t count = 0;
  bool ok = true;
  for (candidate *which = all->at; ok && which < all->at + all->count; which++) {
    const contender_role role = read_role(which->role);
    if (!open_kernel(all->job, which) ||
        ((role == VECTOR || role == OTHER) &&
         (resource(which, "spill_bytes=") > tolerated || resource(which, "serialized="))))
      continue;
    ft_entry *entry = &entries[count];
    *entry = which->compiled.entries[0];
    ok = ft_unpack_cubin(&which->compiled, entry, &cubins[count], error);
    entry->text[FT_KEY] = which->build.key.text;
    entry->text[FT_OVERRIDES] = which->role;
    entry->text[FT_RECORD] = which->build.source.record;
    entry->cubin = count++;
  }
  if (ok) fprintf(stderr, "  %u of %zu kernels neither spill nor serialize\n", count, all->count);
  ok = ok && ft_encode_pack(entries, count, cubins, count, &file, error) && ft_write_file(path, file, error);
  while (count > 0) free(cubins[--count].data);
  free(file.data);
  return ok;
}

static bool build_pack(tune_job *job, const char *path, ft_error *error) {
  batch *all = calloc(1, sizeof *all);
  if (!all) return FT_OUT_OF_MEMORY(error);
  all->job = job;
  const bool ok = list_candidates(all, error) && compile_the_missing(all, error) &&
                  (all->out_of_time || (write_survivors(all, path, error) && ft_read_pack(path, &job->pack, error)));
  for (size_t i = 0; i < all->count; i++) ft_end_build(&all->at[i].build), ft_close_pack(&all->at[i].compiled);
  ft_free_rendering(&all->list);
  free(all);
  return ok;
}

bool open_candidates(tune_job *job, ft_error *error) {
  const ft_templates *templates = ft_get_templates(error);
  const ft_tuning *tuning = templates ? ft_get_tuning(error) : NULL;
  if (!tuning) return false;
  const ft_key_text key = ft_format_key(&job->request->key);
  job->digest = ft_hash_tuning(tuning, &job->request->key, (uint64_t)job->given->candidates);
  job->digest =
      ft_hash_text(key.text, ft_hash_text(job->request->overrides.text, ft_hash_text(templates->digest, job->digest)));
  const work_path path = path_in_work(job, job->digest, "pack");
  ft_error missing;
  if (!ft_read_pack(path.text, &job->pack, &missing) && seconds_now() < job->deadline &&
      !build_pack(job, path.text, error))
    return false;
  for (const ft_entry *entry = job->pack.entries; entry && entry < job->pack.entries + job->pack.entry_count; entry++) {
    if (strcmp(entry->text[FT_KEY], key.text) != 0) job->forward = entry;
    else if (job->count < MAX_CONTENDERS) job->contenders[job->count++] = entry;
  }
  return true;
}
