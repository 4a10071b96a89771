#include "generator/tuning.h"

#include <pthread.h>
#include <stdlib.h>
#include <string.h>

#include "generator/files.h"
#include "generator/hash.h"
#include "generator/templates.h"

static ft_tuning in_force;
static ft_error load_error;

const char *ft_family_of(const ft_request *row) {
  const char *found = ft_find_pair(row->overrides.text, "family");
  return found ? found : "";
}

static int by_key_and_family(const void *first, const void *second) {
  const ft_request *a = first, *b = second;
  const int by_key = memcmp(&a->key, &b->key, sizeof a->key);
  if (by_key) return by_key;
  const size_t length = strcspn(ft_family_of(a), " "), other_length = strcspn(ft_family_of(b), " ");
  if (length != other_length) return length < other_length ? -1 : 1;
  return memcmp(ft_family_of(a), ft_family_of(b), length);
}

bool ft_rows_clash(const ft_request *first, const ft_request *second) { return by_key_and_family(first, second) == 0; }

bool ft_parse_tuning(const char *name, const char *text, size_t size, ft_kernel_list *rows, ft_error *error) {
  *rows = (ft_kernel_list){0};
  if (!ft_parse_kernel_list(name, text, size, rows, error)) return false;
  for (size_t i = 0; i < rows->count; i++)
    if (!*ft_family_of(&rows->at[i]))
      return FT_FAIL(error, FT_INVALID, "%s, line %d: a row is KEY ; SCHEDULE, and the schedule names its family", name,
                     rows->at[i].line);
  if (rows->count > 1) qsort(rows->at, rows->count, sizeof *rows->at, by_key_and_family);
  for (size_t i = 1; i < rows->count; i++) {
    const int line = rows->at[i].line, other = rows->at[i - 1].line;
    if (ft_rows_clash(&rows->at[i], &rows->at[i - 1]))
      return FT_FAIL(error, FT_INVALID, "%s, line %d: line %d has the same key and family; remove one of them", name,
                     line > other ? line : other, line > other ? other : line);
  }
  return true;
}

static bool load_file(const char *path, ft_tuning_table *table, ft_error *error) {
  ft_bytes file = {0};
  table->name = strdup(ft_input_name(path));
  const bool ok = (table->name || FT_OUT_OF_MEMORY(error)) && ft_read_input(path, FT_LIST_MAX_BYTES, &file, error) &&
                  ft_parse_tuning(table->name, file.data, file.size, &table->rows, error);
  free(file.data);
  return ok || FT_FAIL(error, FT_INVALID, "the tuning table (FLASHT_TUNING): %s", error->message);
}

static void load_tables(void) {
  const char *path = ft_environment("FLASHT_TUNING");
  const ft_template *text = &ft_embedded_tuning[0];
  ft_tuning_table *built_in = &in_force.tables[1];
  built_in->name = "the built-in tuning table";
  if (!path || load_file(path, &in_force.tables[0], &load_error))
    ft_parse_tuning(built_in->name, text->text, text->size, &built_in->rows, &load_error);
}

const ft_tuning *ft_get_tuning(ft_error *error) {
  static pthread_once_t once = PTHREAD_ONCE_INIT;
  pthread_once(&once, load_tables);
  if (load_error.kind == FT_OK) return &in_force;
  *error = load_error;
  return NULL;
}

ft_kinship ft_kinship_of(const ft_request *row, const ft_key *key) {
  ft_key plainer = *key;
  plainer.instrument = FT_UNTIMED;
  if (memcmp(&row->key, &plainer, sizeof plainer) == 0) return FT_SAME_KEY;
  for (int i = 0; i < FT_FEATURE_COUNT; i++)
    if (i != FT_ALL_E4M3 && i != FT_KV_E4M3) plainer.features[i] &= row->key.features[i];
  for (int kind = 0; kind < FT_MOD_KINDS; kind++)
    if (!ft_is_set(row->key.mods[kind])) plainer.mods[kind] = row->key.mods[kind];
  return memcmp(&row->key, &plainer, sizeof plainer) == 0 ? FT_PLAINER_KEY : FT_OTHER_KEY;
}

uint64_t ft_hash_tuning(const ft_tuning *tuning, const ft_key *key, uint64_t seed) {
  for (const ft_tuning_table *table = tuning->tables; table < tuning->tables + FT_COUNT(tuning->tables); table++)
    for (size_t i = 0; i < table->rows.count; i++) {
      const ft_request *row = &table->rows.at[i];
      if (ft_kinship_of(row, key) != FT_OTHER_KEY)
        seed = ft_hash_text(row->overrides.text, ft_hash(&row->key, sizeof row->key, seed));
    }
  return seed;
}
