#include "generator/kernel_list.h"

#include <stdlib.h>
#include <string.h>
#include <strings.h>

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

// KIND=DIGEST TEXT makes the mod known to the keys that name it.
static bool read_definition(char *rest, ft_error *error) {
  rest += strspn(rest, " \t");
  char *digest = strsep(&rest, " \t");
  const char *name = strsep(&digest, "=");
  const ft_mod_kind kind = strcasecmp(name, ft_mod_names[FT_MASK_MOD]) == 0 ? FT_MASK_MOD : FT_SCORE_MOD;
  if (!digest || !rest || strcasecmp(name, ft_mod_names[kind]) != 0)
    return FT_FAIL(error, FT_INVALID, "write 'define mask_mod=DIGEST TEXT', or the same with score_mod");
  const ft_mod *mod = ft_intern_mod(rest, kind, error);
  return mod && (strcasecmp(digest, ft_format_digest(mod->digest).text) == 0 ||
                 FT_FAIL(error, FT_INVALID, "this text has the digest %s: write that here and in the keys that use it",
                         ft_format_digest(mod->digest).text));
}

static bool read_request(char *key, ft_request *request, ft_error *error) {
  char *overrides = key;
  strsep(&overrides, ";");
  return ft_parse_key(key, &request->key, error) && ft_parse_overrides(overrides, &request->overrides, error);
}

static bool read_line(const char *line, const char *name, int number, ft_kernel_list *list, ft_error *error) {
  if (ft_starts_with_mark(line)) line += FT_MARK_BYTES;  // joined files have one in the middle too
  const size_t length = strcspn(line, "#\r\n");
  if (strspn(line, " \t;") == length) return true;
  char *copy = strndup(line, length);
  if (!copy) return FT_OUT_OF_MEMORY(error);
  char *start = copy + strspn(copy, " \t");
  ft_request request = {.file = name, .line = number};
  const bool ok = strncasecmp(start, FT_DEFINE, strlen(FT_DEFINE)) == 0
                      ? read_definition(start + strlen(FT_DEFINE), error)
                      : read_request(copy, &request, error) && ft_add_request(list, &request, error);
  free(copy);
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
