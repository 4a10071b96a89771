#include "generator/kernel_list.h"

#include <errno.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/file.h>

#include "generator/files.h"

enum { MAX_BYTES = 16 << 20 };

bool ft_add_request(ft_kernel_list *list, const ft_request *request, ft_error *error) {
  ft_request *grown = realloc(list->at, (list->count + 1) * sizeof *grown);
  if (!grown) return FT_OUT_OF_MEMORY(error);
  grown[list->count++] = *request;
  list->at = grown;
  return true;
}

static bool read_line(char *text, int number, ft_kernel_list *list, ft_error *error) {
  // Joined files have one in the middle too.
  if (strncmp(text, "\xef\xbb\xbf", 3) == 0) text += 3;
  text[strcspn(text, "#")] = '\0';
  if (!text[strspn(text, " \t")]) return true;
  const char *key = strsep(&text, ";");
  ft_request request = {.line = number};
  return ft_parse_key(key, &request.key, error) && ft_parse_overrides(text, &request.overrides, error) &&
         ft_add_request(list, &request, error);
}

bool ft_read_kernel_list(const char *path, ft_kernel_list *list, ft_error *error) {
  ft_bytes file;
  if (!ft_read_file(path, MAX_BYTES, &file, error)) return false;
  bool ok =
      strlen(file.data) == file.size || FT_FAIL(error, FT_INVALID, "%s is not plain text: save it as UTF-8", path);
  char *text = file.data;
  for (int number = 1; ok && *text; number++) {
    char *end = text + strcspn(text, "\r\n"), *next = end + (*end != '\0') + (end[0] == '\r' && end[1] == '\n');
    *end = '\0';
    ok = read_line(text, number, list, error) ||
         FT_FAIL(error, error->kind, "%s, line %d: %s", path, number, error->message);
    text = next;
  }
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
