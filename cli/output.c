#include "cli/output.h"

#include <errno.h>
#include <fcntl.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "generator/kernel_list.h"
#include "generator/templates.h"

// Such as /dev/fd/3. The shell has opened it, perhaps to append, so it is not ours to replace.
static bool is_descriptor(const struct stat *link) {
  struct stat of_proc;
  return lstat("/proc/self", &of_proc) == 0 && link->st_dev == of_proc.st_dev;
}

// By hand, since the last target need not exist yet.
static bool follow_links(destination *to) {
  struct stat link;
  while (lstat(to->path, &link) == 0 && S_ISLNK(link.st_mode)) {
    if (is_descriptor(&link)) {
      to->kind = TO_STREAM;
      break;
    }
    char target[PATH_MAX] = "";
    if (readlink(to->path, target, sizeof target - 1) < 0) return false;
    const size_t kept = target[0] == '/' ? 0 : (size_t)ft_directory_length(to->path), size = strlen(target) + 1;
    if (kept + size > sizeof to->path) {
      errno = ENAMETOOLONG;
      return false;
    }
    memcpy(to->path + kept, target, size);
  }
  return true;
}

static bool is_a_template(const struct stat *file) {
  ft_error reported_later;
  const ft_templates *templates = ft_get_templates(&reported_later);
  for (size_t i = 0; templates && templates->directory && i < templates->count; i++) {
    char path[2 * PATH_MAX];
    snprintf(path, sizeof path, "%s/%s", templates->directory, templates->files[i].name);
    if (ft_input_is(path, file)) return true;
  }
  return false;
}

// Also catches a list that reached us through a pipe.
static bool holds_keys(const char *path) {
  ft_error ignored;
  ft_bytes text = {0};
  ft_kernel_list keys = {0};
  if (ft_read_file(path, FT_LIST_MAX_BYTES, &text, &ignored))
    ft_parse_kernel_list(path, text.data, text.size, &keys, &ignored);
  free(text.data);
  free(keys.at);
  return keys.count > 0;
}

// What writing this file would destroy, or NULL. `tune` only adds to its table, so it may follow that one too.
static const char *what_would_be_lost(const options *given, const struct stat *file) {
  for (int i = 0; i < given->list_count; i++)
    if (ft_input_is(given->lists[i], file)) return "the input of --list";
  for (int kind = 0; kind < FT_MOD_KINDS; kind++)
    if (ft_input_is(given->mod_arguments[kind], file)) return "an input, as a mod";
  if (is_a_template(file)) return "an input, in FLASHT_TEMPLATES";
  if (ft_input_is(ft_environment("FLASHT_NVRTC"), file)) return "an input, as FLASHT_NVRTC";
  if (given->command == TUNE) return NULL;
  if (ft_input_is(ft_environment("FLASHT_TUNING"), file)) return "an input, as the tuning table";
  return holds_keys(given->output) ? "a list of kernels or a tuning table" : NULL;
}

static bool check_existing(const options *given, const struct stat *file, ft_error *error) {
  if (S_ISDIR(file->st_mode))
    return FT_FAIL(error, FT_INVALID, "cannot write %s: it is a directory; name a file in it", given->output);
  if (S_ISBLK(file->st_mode)) return FT_FAIL(error, FT_INVALID, "will not write %s: it is a disk", given->output);
  const char *loss = S_ISREG(file->st_mode) ? what_would_be_lost(given, file) : NULL;
  return !loss ||
         FT_FAIL(error, FT_INVALID, "will not overwrite %s: it is %s; give -o another file", given->output, loss);
}

bool choose_destination(const options *given, destination *result, ft_error *error) {
  const char *path = given->output;
  if (!path) return FT_FAIL(error, FT_INVALID, "say where to write, with -o FILE");
  struct stat file, standard;
  const bool exists = (ft_is_dash(path) ? fstat(STDOUT_FILENO, &file) : stat(path, &file)) == 0;
  if (!exists && errno != ENOENT) return ft_fail_with_errno(error, "write", path);
  if (exists && !check_existing(given, &file, error)) return false;
  snprintf(result->path, sizeof result->path, "%s", path);
  if (exists && fstat(STDOUT_FILENO, &standard) == 0 && ft_same_file(&file, &standard)) {
    result->kind = TO_STANDARD_OUTPUT;
    return true;
  }
  if (exists && S_ISSOCK(file.st_mode)) return FT_FAIL(error, FT_INVALID, "cannot write %s: it is a socket", path);
  result->kind = exists && !S_ISREG(file.st_mode) ? TO_STREAM : TO_FILE;
  if ((exists && access(path, W_OK) != 0) || !follow_links(result)) return ft_fail_with_errno(error, "write", path);
  if (result->kind == TO_STREAM || ft_can_create_beside(result->path)) return true;
  return FT_FAIL(error, FT_SYSTEM, "cannot write %s: %s%s", result->path, strerror(errno),
                 exists ? "; a new file in its directory has to take its place" : "");
}

bool write_destination(const destination *to, ft_bytes contents, ft_error *error) {
  if (to->kind == TO_FILE) return ft_write_file(to->path, contents, error);
  if (to->kind == TO_STANDARD_OUTPUT)
    return ft_write_all(STDOUT_FILENO, contents) || ft_fail_with_errno(error, "write to", "standard output");
  const int file = open(to->path, O_WRONLY | O_APPEND | O_CLOEXEC);
  const bool written = file >= 0 && ft_write_all(file, contents);
  return (file >= 0 && close(file) == 0 && written) || ft_fail_with_errno(error, "write", to->path);
}
