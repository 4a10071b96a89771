#include "runtime/packs.h"

#include <pthread.h>
#include <stdatomic.h>
#include <stdlib.h>
#include <string.h>

#include "generator/overrides.h"
#include "runtime/version_1.h"

// Packs are only ever appended, so readers need no lock.
typedef struct node {
  ft_pack pack;
  _Atomic(struct node *) next;
} node;

static _Atomic(node *) first;
static ft_error environment_error;

static bool append(ft_pack *pack, ft_error *error) {
  node *added = calloc(1, sizeof *added);
  if (!added) {
    ft_close_pack(pack);
    return FT_OUT_OF_MEMORY(error);
  }
  added->pack = *pack;
  _Atomic(node *) *link = &first;
  for (node *found = NULL; !atomic_compare_exchange_strong(link, &found, added); found = NULL) link = &found->next;
  return true;
}

bool ft_read_named_pack(const char *path, ft_pack *pack, ft_error *error) {
  ft_bytes file;
  if (!ft_read_input(path, FT_PACK_MAX_BYTES, &file, error))
    return FT_FAIL(error, FT_PACK, "%s; check the path, or make the pack with `flasht pack`", error->message);
  return ft_open_pack(file, ft_input_name(path), pack, error);
}

static bool add_if_pack(const char *path, void *count, ft_error *error) {
  if (!ft_ends_with(path, ".pack")) return true;
  ++*(int *)count;
  ft_pack pack;
  return ft_read_pack(path, &pack, error) && append(&pack, error);
}

static bool add_path(const char *path, ft_error *error) {
  ft_pack pack;
  if (!ft_is_directory(path)) return ft_read_named_pack(path, &pack, error) && append(&pack, error);
  int count = 0;
  return ft_list_directory(path, add_if_pack, &count, error) &&
         (count > 0 || FT_FAIL(error, FT_PACK, "%s has no *.pack file: name the pack itself", path));
}

static void read_environment(void) {
  const char *setting = ft_environment("FLASHT_PACKS");
  char *paths = strdup(setting ? setting : ""), *rest = NULL;
  bool ok = paths || FT_OUT_OF_MEMORY(&environment_error);
  for (char *path = ok ? strtok_r(paths, ":", &rest) : NULL; ok && path; path = strtok_r(NULL, ":", &rest))
    ok = add_path(path, &environment_error);
  if (!ok) ft_set_error(&environment_error, FT_PACK, "FLASHT_PACKS: %s", environment_error.message);
  free(paths);
}

static bool add_environment_packs(ft_error *error) {
  static pthread_once_t once = PTHREAD_ONCE_INIT;
  pthread_once(&once, read_environment);
  if (environment_error.kind != FT_OK) *error = environment_error;
  return environment_error.kind == FT_OK;
}

bool ft_add_packs(const char *path, ft_error *error) { return add_environment_packs(error) && add_path(path, error); }

bool ft_add_pack_bytes(ft_bytes file, ft_error *error) {
  ft_pack pack;
  if (add_environment_packs(error)) return ft_open_pack(file, "(in memory)", &pack, error) && append(&pack, error);
  free(file.data);
  return false;
}

// A plain kernel is slower, and must not serve by accident.
static bool may_stand_in(const ft_entry *entry, const char *overrides) {
  return strcmp(entry->text[FT_OVERRIDES], FT_PLAIN_OVERRIDES) != 0 &&
         ft_pairs_within(overrides, entry->text[FT_OVERRIDES], entry->text[FT_SCHEDULE]);
}

// softmax=paper is exact on the hopper family, so it counts only where it means what it meant to the entry.
static bool asks_for_inexact(const char *overrides, const ft_entry *entry) {
  return ft_find_pair(overrides, "tensor_share") ||
         (ft_pairs_within("softmax=paper", overrides, "") &&
          (ft_find_pair(overrides, "family") || !ft_find_pair(entry->text[FT_OVERRIDES], "family")));
}

static bool is_version_1(const ft_entry *entry) {
  ft_record record;
  ft_error unreadable;  // which loading it will report
  return ft_parse_record(entry->text[FT_RECORD], &record, &unreadable) && ft_is_version_1(&record);
}

bool ft_search_packs(const char *key, const char *overrides, const char *templates, bool skips_version_1,
                     ft_match *match, ft_error *error) {
  *match = (ft_match){0};
  if (!add_environment_packs(error)) return false;
  for (const node *at = first; at; at = at->next) {
    const ft_entry *entry = at->pack.entries + ft_seek_key(&at->pack, key);
    for (; entry < at->pack.entries + at->pack.entry_count && strcmp(entry->text[FT_KEY], key) == 0; entry++) {
      if (templates && strcmp(entry->text[FT_TEMPLATES], templates) != 0) continue;
      if (skips_version_1 && is_version_1(entry)) continue;
      const bool exact = strcmp(entry->text[FT_OVERRIDES], overrides) == 0;
      if (!exact && (match->entry || !may_stand_in(entry, overrides))) continue;
      // By its schedule, since a tuning table can make a kernel inexact with no overrides.
      if (ft_is_inexact(entry->text[FT_SCHEDULE]) && !asks_for_inexact(overrides, entry)) {
        match->withheld = true;
        continue;
      }
      *match = (ft_match){.pack = &at->pack, .entry = entry};
      if (exact) return true;
    }
  }
  return true;
}

bool ft_list_packs(void (*visit)(const ft_pack *pack), ft_error *error) {
  const bool ok = add_environment_packs(error);
  for (const node *at = first; at; at = at->next) visit(&at->pack);
  return ok;
}
