#include "generator/kernel_list.h"

#include <errno.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/file.h>

#include "generator/files.h"

bool ft_add_request(ft_kernel_list *list, const ft_request *request, ft_error *error) {
  if (list->count == FT_LIST_MAX_KERNELS)
    return FT_FAIL(error, FT_INVALID, "there are over %d kernels: split them up", FT_LIST_MAX_KERNELS);
  const bool full = (list->count & (list->count - 1)) == 0;  // the room is a power of two
  ft_request *grown = full ? realloc(list->at, (list->count ? 2 * list->count : 1) * sizeof *grown) : list->at;
  if (!grown) return FT_OUT_OF_MEMORY(error);
  grown[list->count++] = *request;
  list->at = grown;
  return true;
}

bool ft_starts_with_mark(const char *text) { return strncmp(text, "\xef\xbb\xbf", FT_MARK_BYTES) == 0; }

const char *ft_next_line(const char *text) {
  const char *end = text + strcspn(text, "\r\n");
  return end + (*end != '\0') + (end[0] == '\r' && end[1] == '\n');
}

static bool read_line(const char *line, int number, ft_kernel_list *list, ft_error *error) {
  if (ft_starts_with_mark(line)) line += FT_MARK_BYTES;  // joined files have one in the middle too
  const size_t length = strcspn(line, "#\r\n");
  if (strspn(line, " \t") == length) return true;
  char *key = strndup(line, length), *overrides = key;
  if (!key) return FT_OUT_OF_MEMORY(error);
  strsep(&overrides, ";");
  ft_request request = {.line = number};
  const bool ok = ft_parse_key(key, &request.key, error) && ft_parse_overrides(overrides, &request.overrides, error) &&
                  ft_add_request(list, &request, error);
  free(key);
  return ok;
}

bool ft_parse_kernel_list(const char *name, const char *text, size_t size, ft_kernel_list *list, ft_error *error) {
  if (strlen(text) != size) return FT_FAIL(error, FT_INVALID, "%s is not plain text: save it as UTF-8", name);
  for (int number = 1; *text; number++, text = ft_next_line(text))
    if (!read_line(text, number, list, error))
      return FT_FAIL(error, error->kind, "%s, line %d: %s", name, number, error->message);
  return true;
}

bool ft_read_kernel_list(const char *path, ft_kernel_list *list, ft_error *error) {
  ft_bytes file = {0};
  const bool ok = ft_read_file(path, FT_LIST_MAX_BYTES, &file, error) &&
                  ft_parse_kernel_list(path, file.data, file.size, list, error);
  free(file.data);
  return ok;
}

static bool is_listed(const char *path, const ft_key *key, const char *overrides) {
  ft_kernel_list list = {0};
  ft_error ignored;  // a line that somebody is still editing must not stop the recording
  ft_read_kernel_list(path, &list, &ignored);
  bool found = false;
  for (size_t i = 0; i < list.count; i++)
    found |= memcmp(&list.at[i].key, key, sizeof *key) == 0 && strcmp(list.at[i].overrides.text, overrides) == 0;
  free(list.at);
  return found;
}

bool ft_record_kernel(const char *path, const ft_key *key, const char *overrides, ft_error *error) {
  FILE *file = fopen(path, "a+e");
  if (!file) return FT_FAIL(error, FT_SYSTEM, "cannot write %s: %s", path, strerror(errno));
  flock(fileno(file), LOCK_EX);  // without it, a line may only be repeated
  if (!is_listed(path, key, overrides)) {
    const bool unfinished_line = fseek(file, -1, SEEK_END) == 0 && fgetc(file) != '\n';
    fseek(file, 0, SEEK_END);
    fprintf(file, "%s%s%s%s\n", unfinished_line ? "\n" : "", ft_format_key(key).text, *overrides ? " ; " : "",
            overrides);
  }
  return fclose(file) == 0 || FT_FAIL(error, FT_SYSTEM, "cannot write %s: %s", path, strerror(errno));
}
