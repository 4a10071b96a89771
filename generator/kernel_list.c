#include "generator/kernel_list.h"

#include <stdlib.h>
#include <string.h>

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

static bool read_line(const char *line, const char *name, int number, ft_kernel_list *list, ft_error *error) {
  if (ft_starts_with_mark(line)) line += FT_MARK_BYTES;  // joined files have one in the middle too
  const size_t length = strcspn(line, "#\r\n");
  if (strspn(line, " \t;") == length) return true;
  char *key = strndup(line, length), *overrides = key;
  if (!key) return FT_OUT_OF_MEMORY(error);
  strsep(&overrides, ";");
  ft_request request = {.file = name, .line = number};
  const bool ok = ft_parse_key(key, &request.key, error) && ft_parse_overrides(overrides, &request.overrides, error) &&
                  ft_add_request(list, &request, error);
  free(key);
  return ok;
}

bool ft_parse_kernel_list(const char *name, const char *text, size_t size, ft_kernel_list *list, ft_error *error) {
  if (strlen(text) != size) return FT_FAIL(error, FT_INVALID, "%s is not plain text: save it as UTF-8", name);
  for (int number = 1; *text; number++, text = ft_next_line(text))
    if (!read_line(text, name, number, list, error))
      return FT_FAIL(error, error->kind, "%s, line %d: %s", name, number, error->message);
  return true;
}

bool ft_read_kernel_list(const char *path, ft_kernel_list *list, ft_error *error) {
  ft_bytes file = {0};
  const bool ok = ft_read_input(path, FT_LIST_MAX_BYTES, &file, error) &&
                  ft_parse_kernel_list(ft_input_name(path), file.data, file.size, list, error);
  free(file.data);
  return ok;
}
