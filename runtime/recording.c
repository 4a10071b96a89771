#include "runtime/recording.h"

#include <errno.h>
#include <fcntl.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/file.h>
#include <unistd.h>

#include "generator/files.h"
#include "generator/kernel_list.h"

// Gives no text for a stream. Refuses a file that one more line would spoil, such as a pack.
static bool read_so_far(const char *path, const struct stat *status, ft_bytes *text, ft_error *error) {
  if (!S_ISREG(status->st_mode)) return true;
  if (ft_input_is(ft_environment("FLASHT_TUNING"), status))
    return FT_FAIL(error, FT_INVALID, "%s is the tuning table: record into another file", path);
  return ft_read_file(path, FT_LIST_MAX_BYTES, text, error) &&
         (strlen(text->data) == text->size ||
          FT_FAIL(error, FT_INVALID, "%s is not a list of kernels in UTF-8: record into another file", path));
}

static bool is_listed(ft_bytes text, const ft_key *key, const char *overrides) {
  ft_kernel_list list = {0};
  ft_error ignored;  // a line that somebody is still editing must not stop the recording
  if (text.data) ft_parse_kernel_list("", text.data, text.size, &list, &ignored);
  bool found = false;
  for (size_t i = 0; i < list.count; i++)
    found |= memcmp(&list.at[i].key, key, sizeof *key) == 0 && strcmp(list.at[i].overrides.text, overrides) == 0;
  free(list.at);
  return found;
}

static void define_mods(ft_bytes text, const ft_key *key, FILE *stream) {
  for (ft_mod_kind kind = 0; kind < FT_MOD_KINDS; kind++) {
    const ft_mod *mod = ft_find_mod(key->mods[kind], kind);
    if (!mod) continue;
    char start[64];
    snprintf(start, sizeof start, "\n" FT_DEFINE " %s=%s ", ft_mod_names[kind], ft_format_digest(mod->digest).text);
    const bool is_defined = text.data && (strstr(text.data, start) || strstr(text.data, start + 1) == text.data);
    if (!is_defined) fprintf(stream, "%s%s\n", start + 1, mod->text);
  }
}

static bool append_line(int file, const char *path, ft_bytes text, const ft_key *key, const char *overrides,
                        ft_error *error) {
  ft_bytes lines = {0};
  FILE *stream = open_memstream(&lines.data, &lines.size);
  if (!stream) return FT_OUT_OF_MEMORY(error);
  if (text.size > 0 && text.data[text.size - 1] != '\n') fputc('\n', stream);
  define_mods(text, key, stream);
  fprintf(stream, "%s%s%s\n", ft_format_key(key).text, *overrides ? " ; " : "", overrides);
  const bool ok = (fclose(stream) == 0 && ft_write_all(file, lines)) || ft_fail_with_errno(error, "write", path);
  free(lines.data);
  if (ok) return true;
  // Part of a line could name another kernel.
  if (text.data && ftruncate(file, (off_t)text.size) != 0)
    ft_set_error(error, error->kind, "%s; its last line may be cut short", error->message);
  return false;
}

bool ft_record_kernel(const char *path, const ft_key *key, const char *overrides, ft_error *error) {
  // With O_WRONLY, opening a FIFO would wait for a reader.
  const int file = open(path, O_RDWR | O_APPEND | O_CREAT | O_CLOEXEC, 0666);
  if (file < 0) return ft_fail_with_errno(error, "write", path);
  flock(file, LOCK_EX);  // without it, a line may only be repeated
  struct stat status;
  ft_bytes text = {0};
  const bool ok = (fstat(file, &status) == 0 || ft_fail_with_errno(error, "write", path)) &&
                  read_so_far(path, &status, &text, error) &&
                  (is_listed(text, key, overrides) || append_line(file, path, text, key, overrides, error));
  free(text.data);
  return (close(file) == 0 || ft_fail_with_errno(error, "write", path)) && ok;
}

bool ft_can_record(const char *path, ft_error *error) {
  struct stat status;
  if (stat(path, &status) != 0)
    return (errno == ENOENT && ft_can_create_beside(path)) || ft_fail_with_errno(error, "write", path);
  if (S_ISDIR(status.st_mode)) return FT_FAIL(error, FT_SYSTEM, "cannot write %s: it is a directory", path);
  if (access(path, R_OK | W_OK) != 0) return ft_fail_with_errno(error, "write", path);
  ft_bytes text = {0};
  const bool ok = read_so_far(path, &status, &text, error);
  free(text.data);
  return ok;
}
