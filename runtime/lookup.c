#include "runtime/lookup.h"

#include <pthread.h>
#include <stdatomic.h>
#include <stdlib.h>
#include <string.h>

#include "generator/hash.h"
#include "generator/overrides.h"
#include "runtime/jit.h"
#include "runtime/packs.h"
#include "runtime/recording.h"
#include "runtime/settings.h"
#include "runtime/version_1.h"

typedef struct loaded {
  struct loaded *next;
  int device;
  ft_key key;
  ft_kernel kernel;
  atomic_bool recorded;  // until it is, each call tries again, and fails if it cannot
  char schedule[];       // as the caller spelled it, so that a warm call parses nothing
} loaded;

// Readers take no lock, so a thread that compiles never holds up warm calls.
static _Atomic(loaded *) buckets[256];
static pthread_mutex_t loading = PTHREAD_MUTEX_INITIALIZER;

static _Atomic(loaded *) *bucket_of(const ft_key *key, const char *schedule) {
  return &buckets[ft_hash(key, sizeof *key, ft_hash_text(schedule, 0)) % FT_COUNT(buckets)];
}

static loaded *find_in_memory(int device, const ft_key *key, const char *schedule) {
  for (loaded *at = *bucket_of(key, schedule); at; at = at->next)
    if (at->device == device && memcmp(&at->key, key, sizeof *key) == 0 && strcmp(at->schedule, schedule) == 0)
      return at;
  return NULL;
}

typedef enum { FOUND, MISSING, FAILED } outcome;

// With no device, the search only asks whether the kernel could be had.
typedef struct {
  const ft_device *device;
  ft_kernel *kernel;
  ft_overrides overrides;
  const char *templates;
  bool withheld;  // as in ft_match
  bool is_last_resort;
} search;

static bool take(const search *wanted, const ft_pack *pack, const ft_entry *entry, const char *source,
                 ft_error *error) {
  return !wanted->device || ft_load_kernel(wanted->device, pack, entry, source, wanted->kernel, error);
}

static outcome find_stored(search *wanted, const ft_key *key, ft_error *error) {
  ft_match match;
  const bool skips_version_1 = ft_is_faulty_in_version_1(key) && !wanted->is_last_resort;
  if (!ft_search_packs(ft_format_key(key).text, wanted->overrides.text, wanted->templates, skips_version_1, &match,
                       error))
    return FAILED;
  if (match.entry) return take(wanted, match.pack, match.entry, "pack", error) ? FOUND : FAILED;
  wanted->withheld |= match.withheld;

  ft_pack cached;
  if (!ft_find_cached(key, wanted->overrides.text, &cached)) return MISSING;
  ft_error trouble;
  const bool usable = take(wanted, &cached, &cached.entries[0], "cache", &trouble);
  if (!usable) ft_log(FT_LOG_LOADS, "ignoring a cache entry: %s", trouble.message);
  ft_close_pack(&cached);
  return usable ? FOUND : MISSING;
}

static bool compile(const search *wanted, const ft_key *key, ft_error *error) {
  if (!wanted->device) return ft_can_compile(key, wanted->overrides.text, error);
  ft_pack compiled;
  if (!ft_compile(key, wanted->overrides.text, &compiled, error)) return false;
  const bool ok = take(wanted, &compiled, &compiled.entries[0], "jit", error);
  ft_close_pack(&compiled);
  return ok;
}

// The shape class is only a preference, and so is knowing that V lies in K.
static outcome find_in_any_class(search *wanted, const ft_key *key, ft_error *error) {
  outcome result = MISSING;
  ft_key other = *key;
  for (int latent = key->features[FT_LATENT]; result == MISSING && latent >= 0; latent--) {
    other.features[FT_LATENT] = latent;
    for (int i = 0; result == MISSING && i < FT_SHAPE_COUNT; i++, other.shape = (other.shape + 1) % FT_SHAPE_COUNT)
      result = find_stored(wanted, &other, error);
  }
  return result;
}

static bool run_search(search *wanted, const ft_key *key, const char *schedule, ft_error *error) {
  const ft_settings *settings = ft_get_settings(error);
  if (!settings || !ft_parse_overrides(schedule, &wanted->overrides, error) ||
      !ft_edited_templates(&wanted->templates, error))
    return false;
  if (settings->plain && key->pass != FT_MERGE) wanted->overrides = (ft_overrides){FT_PLAIN_OVERRIDES};
  outcome result = find_stored(wanted, key, error);
  if (result != MISSING) return result == FOUND;
  if (compile(wanted, key, error)) return true;
  const bool lacks_a_compiler = error->kind == FT_NO_KERNEL;
  if (lacks_a_compiler) result = find_in_any_class(wanted, key, error);
  wanted->is_last_resort = true;
  if (result == MISSING) result = (lacks_a_compiler ? find_in_any_class : find_stored)(wanted, key, error);
  if (result != MISSING || !lacks_a_compiler) return result == FOUND;
  return FT_FAIL(error, FT_NO_KERNEL, "no pack has the kernel '%s'%s%s%s%s, and %s", ft_format_key(key).text,
                 *wanted->overrides.text ? " with " : "", wanted->overrides.text,
                 wanted->templates ? " from the templates in FLASHT_TEMPLATES" : "",
                 wanted->withheld ? " (one has an inexact one, for calls that ask for its tensor_share)" : "",
                 error->message);
}

static bool record(loaded *used, ft_error *error) {
  const char *path = ft_get_settings(error)->record;
  ft_overrides asked;
  used->recorded =
      used->recorded || !*path || used->key.instrument ||
      (ft_parse_overrides(used->schedule, &asked, error) && ft_record_kernel(path, &used->key, asked.text, error));
  return used->recorded || FT_FAIL(error, error->kind, "FLASHT_RECORD: %s", error->message);
}

static loaded *load(const ft_device *device, const ft_key *key, const char *schedule, ft_error *error) {
  const size_t schedule_bytes = strlen(schedule) + 1;
  loaded *fresh = calloc(1, sizeof *fresh + schedule_bytes);
  search wanted = {.device = device, .kernel = fresh ? &fresh->kernel : NULL};
  if (!(fresh ? run_search(&wanted, key, schedule, error) : FT_OUT_OF_MEMORY(error))) {
    free(fresh);
    return NULL;
  }
  ft_log(FT_LOG_LOADS, "%s [%s] on GPU %d from %s", fresh->kernel.key, fresh->kernel.schedule, device->ordinal,
         fresh->kernel.origin);
  _Atomic(loaded *) *bucket = bucket_of(key, schedule);
  fresh->next = *bucket;
  fresh->device = device->ordinal;
  fresh->key = *key;
  memcpy(fresh->schedule, schedule, schedule_bytes);
  *bucket = fresh;
  return fresh;
}

const ft_kernel *ft_find_kernel(const ft_device *device, const ft_key *key, const char *schedule, ft_error *error) {
  if (!schedule) schedule = "";
  loaded *found = find_in_memory(device->ordinal, key, schedule);
  if (found && found->recorded) return &found->kernel;
  pthread_mutex_lock(&loading);
  found = find_in_memory(device->ordinal, key, schedule);
  if (!found) found = load(device, key, schedule, error);
  const bool ok = found && record(found, error);
  pthread_mutex_unlock(&loading);
  return ok ? &found->kernel : NULL;
}

bool ft_kernel_is_available(const ft_key *key, const char *schedule, ft_error *error) {
  search wanted = {0};
  return run_search(&wanted, key, schedule, error);
}
