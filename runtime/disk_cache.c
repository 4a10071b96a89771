#include "runtime/disk_cache.h"

#include <inttypes.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>
#include <unistd.h>

#include "generator/hash.h"
#include "generator/nvrtc.h"
#include "generator/templates.h"
#include "generator/tuning.h"
#include "runtime/settings.h"

typedef struct {
  char text[PATH_MAX + 128];
} cache_path;

// Loading NVRTC only to ask its version would take longer than all the rest of a cache hit. So the cache keeps a note
// of the library that this environment led to, which holds while that file is unchanged.
typedef struct {
  char version[32];
  char library[PATH_MAX];
  int64_t size, modified;
} compiler_note;

static const char *cache_directory(void) {
  ft_error ignored;
  const ft_settings *settings = ft_get_settings(&ignored);
  return settings && settings->cache_directory[0] ? settings->cache_directory : NULL;
}

static cache_path note_path(const char *directory) {
  static const char *const SEARCH_SETTINGS[] = {"FLASHT_NVRTC", "LD_LIBRARY_PATH", "CUDA_HOME", "CUDA_PATH"};
  uint64_t hash = 0;
  for (size_t i = 0; i < FT_COUNT(SEARCH_SETTINGS); i++) {
    const char *value = ft_environment(SEARCH_SETTINGS[i]);
    hash = ft_hash_text(value ? value : "", hash);
  }
  cache_path path;
  snprintf(path.text, sizeof path.text, "%s/%016" PRIx64 ".compiler", directory, hash);
  return path;
}

static bool read_note(const char *directory, compiler_note *note) {
  ft_error ignored;
  ft_bytes file = {0};
  const bool found =
      ft_read_file(note_path(directory).text, sizeof *note, &file, &ignored) && file.size == sizeof *note;
  if (found) memcpy(note, file.data, sizeof *note);
  free(file.data);
  return found && memchr(note->version, '\0', sizeof note->version) &&
         memchr(note->library, '\0', sizeof note->library);
}

static void stamp(compiler_note *note) {
  struct stat status = {0};
  stat(note->library, &status);
  note->size = status.st_size;
  note->modified = status.st_mtime;
}

static bool is_current(const compiler_note *note) {
  compiler_note now = *note;
  stamp(&now);
  return now.size == note->size && now.modified == note->modified;
}

static bool find_compiler(const char *directory, compiler_note *note) {
  const bool noted = read_note(directory, note);
  if (noted && is_current(note) && !ft_nvrtc_is_resident()) return true;
  ft_error ignored;
  const ft_nvrtc *nvrtc = ft_get_nvrtc(&ignored);
  if (!nvrtc) return noted;  // what the last compiler made is still good

  compiler_note fresh = {0};
  memcpy(fresh.version, nvrtc->version, sizeof fresh.version);
  memcpy(fresh.library, nvrtc->path, sizeof fresh.library);
  stamp(&fresh);
  if (!noted || memcmp(&fresh, note, sizeof fresh) != 0)
    ft_write_file(note_path(directory).text, (ft_bytes){(char *)&fresh, sizeof fresh}, &ignored);
  *note = fresh;
  return true;
}

// The name covers all that the kernel was made from.
static bool entry_path(const char *directory, const ft_key *key, const char *overrides, cache_path *path) {
  static const char *const OPTIONS[] = {FT_NVRTC_OPTIONS};
  ft_error ignored;
  compiler_note compiler;
  const ft_templates *templates = ft_get_templates(&ignored);
  const ft_tuning *tuning = ft_get_tuning(&ignored);
  if (!templates || !tuning || !find_compiler(directory, &compiler)) return false;
  uint64_t hash = ft_hash_text(templates->digest, ft_hash_tuning(tuning, key, FT_PACK_VERSION));
  hash = ft_hash_text(ft_format_key(key).text, ft_hash_text(overrides, hash));
  for (size_t i = 0; i < FT_COUNT(OPTIONS); i++) hash = ft_hash_text(OPTIONS[i], hash);
  snprintf(path->text, sizeof path->text, "%s/%016" PRIx64 "-%s.pack", directory, hash, compiler.version);
  return true;
}

bool ft_read_cache(const ft_key *key, const char *overrides, ft_pack *pack) {
  const char *directory = cache_directory();
  cache_path path;
  if (!directory || !ft_is_directory(directory) || !entry_path(directory, key, overrides, &path) ||
      access(path.text, F_OK) != 0)
    return false;
  ft_error error;
  if (ft_read_pack(path.text, pack, &error) && pack->entry_count == 1 &&
      strcmp(pack->entries[0].text[FT_KEY], ft_format_key(key).text) == 0 &&
      strcmp(pack->entries[0].text[FT_OVERRIDES], overrides) == 0)
    return true;
  ft_log(FT_LOG_LOADS, "ignoring the damaged cache entry %s", path.text);
  ft_close_pack(pack);
  return false;
}

void ft_write_cache(const ft_key *key, const char *overrides, ft_bytes file) {
  const char *directory = cache_directory();
  ft_error error = {FT_SYSTEM, "neither FLASHT_CACHE_DIR nor HOME is set"};
  cache_path path;
  if (!directory || !ft_make_directories(directory, &error) || !entry_path(directory, key, overrides, &path) ||
      !ft_write_file(path.text, file, &error))
    ft_log(FT_LOG_LOADS, "the kernel will be compiled again next time: %s", error.message);
}
