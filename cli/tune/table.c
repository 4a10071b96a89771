// Writes a row into a tuning table that people also edit.
#include <fcntl.h>
#include <libgen.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/file.h>
#include <unistd.h>

#include "cli/tune/job.h"
#include "generator/tuning.h"

static const char HEADING[] = "# Tuned schedules, from `flasht tune`: KEY ; SCHEDULE\n";

static bool read_table(const char *path, ft_bytes *file, ft_kernel_list *rows, ft_error *error) {
  *file = (ft_bytes){0};
  *rows = (ft_kernel_list){0};
  if (access(path, F_OK) != 0) {
    *file = (ft_bytes){strdup(HEADING), strlen(HEADING)};
    return file->data || FT_OUT_OF_MEMORY(error);
  }
  return ft_read_file(path, FT_LIST_MAX_BYTES, file, error) &&
         ft_parse_tuning(path, file->data, file->size, rows, error);
}

bool check_table(const char *path, ft_error *error) {
  ft_bytes file;
  ft_kernel_list rows;
  const bool ok = read_table(path, &file, &rows, error);
  free(file.data);
  free(rows.at);
  return ok;
}

static const char *line_start(const char *text, int number) {
  if (ft_starts_with_mark(text)) text += FT_MARK_BYTES;
  while (*text && --number > 0) text = ft_next_line(text);
  return text;
}

static bool sorts_before(const ft_request *a, const ft_request *b) {
  const int by_key = strcmp(ft_format_key(&a->key).text, ft_format_key(&b->key).text);
  return (by_key ? by_key : strcmp(ft_family_of(a), ft_family_of(b))) < 0;
}

// After the last row that sorts before it; otherwise before the first row, or at the end.
static int place_for(const ft_kernel_list *rows, const ft_request *fresh) {
  int after = 0, first = INT_MAX;
  for (size_t i = 0; i < rows->count; i++) {
    const ft_request *row = &rows->at[i];
    if (row->line < first) first = row->line;
    if (row->line > after && sorts_before(row, fresh)) after = row->line;
  }
  return after ? after + 1 : first;
}

static bool write_with_row(const char *path, const char *text, int number, bool replaces, const char *row,
                           ft_error *error) {
  const char *start = line_start(text, number), *rest = replaces ? ft_next_line(start) : start;
  const char *ending = strstr(text, "\r\n") ? "\r\n" : strchr(text, '\r') ? "\r" : "\n";
  const bool unfinished_line = start > line_start(text, 1) && !strchr("\r\n", start[-1]);
  char *joined = NULL;
  const int size = asprintf(&joined, "%.*s%s%s%s%s", (int)(start - text), text, unfinished_line ? ending : "", row,
                            *row ? ending : "", rest);
  if (size < 0) return FT_OUT_OF_MEMORY(error);
  const bool ok = ft_write_file(path, (ft_bytes){joined, (size_t)size}, error);
  free(joined);
  return ok;
}

// An empty row removes the one that is there.
static bool update(const char *path, const ft_request *fresh, const char *row, ft_error *error) {
  ft_bytes file;
  ft_kernel_list rows;
  bool ok = read_table(path, &file, &rows, error);
  size_t index = 0;
  while (index < rows.count && !ft_rows_clash(&rows.at[index], fresh)) index++;
  const bool replaces = index < rows.count;
  // A row whose schedule stands keeps its comment, so that a diff shows only real changes.
  const bool stands = replaces && strcmp(rows.at[index].overrides.text, fresh->overrides.text) == 0;
  if (ok && (*row ? !stands : replaces))
    ok =
        write_with_row(path, file.data, replaces ? rows.at[index].line : place_for(&rows, fresh), replaces, row, error);
  free(file.data);
  free(rows.at);
  return ok;
}

// Several GPUs may be tuning into one table. It is replaced whole, so the lock is on its directory.
static bool update_alone(const char *path, const ft_request *fresh, const char *row, ft_error *error) {
  char directory[PATH_MAX];
  snprintf(directory, sizeof directory, "%s", path);
  const int lock = open(dirname(directory), O_RDONLY | O_CLOEXEC);
  flock(lock, LOCK_EX);
  const bool ok = update(path, fresh, row, error);
  close(lock);
  return ok;
}

bool put_row(const char *path, const ft_key *key, const char *schedule, const char *comment, ft_error *error) {
  ft_request fresh = {.key = *key};
  char row[4096];
  snprintf(row, sizeof row, "%s ; %s  # %s", ft_format_key(key).text, schedule, comment);
  return ft_parse_overrides(schedule, &fresh.overrides, error) && update_alone(path, &fresh, row, error);
}

bool drop_beaten_row(const char *path, const ft_key *key, const char *beaten, const char *winner, ft_error *error) {
  ft_request old = {.key = *key}, fresh = old;
  return ft_parse_overrides(beaten, &old.overrides, error) && ft_parse_overrides(winner, &fresh.overrides, error) &&
         (ft_rows_clash(&old, &fresh) || update_alone(path, &old, "", error));
}
