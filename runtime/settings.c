#include "runtime/settings.h"

#include <pthread.h>
#include <stdarg.h>
#include <stdio.h>
#include <string.h>
#include <strings.h>
#include <unistd.h>

#include "generator/files.h"

static const char *const OFF[] = {"0", "off", "false", "no"}, *const ON[] = {"1", "on", "true", "yes"};

static ft_settings settings;
static ft_error settings_error;

static bool is_one_of(const char *text, const char *const words[4]) {
  for (int i = 0; i < 4; i++)
    if (strcasecmp(text, words[i]) == 0) return true;
  return false;
}

static void find_cache_directory(char path[PATH_MAX]) {
  const char *chosen = ft_environment("FLASHT_CACHE_DIR"), *xdg = ft_environment("XDG_CACHE_HOME");
  const char *home = ft_environment("HOME");
  int length = 0;
  if (chosen) length = snprintf(path, PATH_MAX, "%s", chosen);
  else if (xdg && xdg[0] == '/') length = snprintf(path, PATH_MAX, "%s/flasht", xdg);
  else if (home) length = snprintf(path, PATH_MAX, "%s/.cache/flasht", home);
  if (length >= PATH_MAX) path[0] = '\0';
}

// From the root, so that a workload which changes its directory still writes one list.
static void find_record(char path[PATH_MAX]) {
  const char *chosen = ft_environment("FLASHT_RECORD");
  if (!chosen) return;
  char here[PATH_MAX];
  const bool relative = chosen[0] != '/' && getcwd(here, sizeof here);
  if (snprintf(path, PATH_MAX, "%s%s%s", relative ? here : "", relative ? "/" : "", chosen) >= PATH_MAX)
    ft_set_error(&settings_error, FT_INVALID, "FLASHT_RECORD: the path is over %d bytes", PATH_MAX - 1);
}

static bool read_switch(const char *name, bool fallback) {
  const char *text = ft_environment(name);
  if (text && !is_one_of(text, ON) && !is_one_of(text, OFF))
    ft_set_error(&settings_error, FT_INVALID, "%s is '%s': set it to 0 or 1", name, text);
  return text ? is_one_of(text, ON) : fallback;
}

static void read_settings(void) {
  settings.jit = read_switch("FLASHT_JIT", true);
  settings.plain = read_switch("FLASHT_PLAIN", false);
  const char *log = ft_environment("FLASHT_LOG");
  if (log && !is_one_of(log, OFF)) settings.log = strcmp(log, "2") == 0 ? FT_LOG_CALLS : FT_LOG_LOADS;
  find_record(settings.record);
  find_cache_directory(settings.cache_directory);
}

const ft_settings *ft_get_settings(ft_error *error) {
  static pthread_once_t once = PTHREAD_ONCE_INIT;
  pthread_once(&once, read_settings);
  if (settings_error.kind == FT_OK) return &settings;
  *error = settings_error;
  return NULL;
}

void ft_log(ft_log_level level, const char *format, ...) {
  ft_error ignored;
  if (!ft_get_settings(&ignored) || settings.log < level) return;
  char line[4096];
  va_list arguments;
  va_start(arguments, format);
  vsnprintf(line, sizeof line, format, arguments);
  va_end(arguments);
  fprintf(stderr, "flasht: %s\n", line);
}
