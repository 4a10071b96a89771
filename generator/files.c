#include "generator/files.h"

#include <dirent.h>
#include <errno.h>
#include <fcntl.h>
#include <limits.h>
#include <stdatomic.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>
#include <time.h>
#include <unistd.h>

static bool fail_with_errno(ft_error *error, const char *action, const char *path) {
  return FT_FAIL(error, FT_SYSTEM, "cannot %s %s: %s", action, path, strerror(errno));
}

static bool read_open_file(int file, const char *path, size_t limit, ft_bytes *contents, ft_error *error) {
  struct stat status;
  if (fstat(file, &status) != 0) return fail_with_errno(error, "read", path);
  if (!S_ISREG(status.st_mode)) return FT_FAIL(error, FT_SYSTEM, "cannot read %s: it is not a regular file", path);
  const size_t size = (size_t)status.st_size;
  if (size > limit) return FT_FAIL(error, FT_SYSTEM, "cannot read %s: it is over the limit of %zu bytes", path, limit);
  char *data = malloc(size + 1);
  if (!data) return FT_OUT_OF_MEMORY(error);
  size_t done = 0;
  while (done < size) {
    const ssize_t count = read(file, data + done, size - done);
    if (count == 0) break;
    if (count > 0) {
      done += (size_t)count;
    } else if (errno != EINTR) {
      fail_with_errno(error, "read", path);
      free(data);
      return false;
    }
  }
  data[done] = '\0';
  *contents = (ft_bytes){data, done};
  return true;
}

bool ft_read_file(const char *path, size_t limit, ft_bytes *contents, ft_error *error) {
  // Without O_NONBLOCK, opening a FIFO would hang.
  const int file = open(path, O_RDONLY | O_CLOEXEC | O_NONBLOCK);
  if (file < 0) return fail_with_errno(error, "read", path);
  const bool ok = read_open_file(file, path, limit, contents, error);
  close(file);
  return ok;
}

static bool write_and_close(int file, ft_bytes contents) {
  size_t done = 0;
  while (done < contents.size) {
    const ssize_t count = write(file, contents.data + done, contents.size - done);
    if (count < 0 && errno != EINTR) break;
    if (count > 0) done += (size_t)count;
  }
  const bool written = done == contents.size && (fsync(file) == 0 || errno == EINVAL);
  return close(file) == 0 && written;
}

bool ft_write_file(const char *path, ft_bytes contents, ft_error *error) {
  struct stat status;
  if (stat(path, &status) == 0 && !S_ISREG(status.st_mode)) {
    // A rename would replace a device such as /dev/null.
    const int file = open(path, O_WRONLY | O_CLOEXEC);
    return (file >= 0 && write_and_close(file, contents)) || fail_with_errno(error, "write", path);
  }
  // The time keeps names apart where containers with equal process ids share a directory.
  static atomic_uint serial;
  struct timespec now;
  clock_gettime(CLOCK_REALTIME, &now);
  char temporary[PATH_MAX + 64];
  snprintf(temporary, sizeof temporary, "%s.%d-%u-%ld.tmp", path, getpid(), serial++, now.tv_nsec);
  const int file = open(temporary, O_WRONLY | O_CREAT | O_EXCL | O_CLOEXEC, 0666);
  if (file < 0) return fail_with_errno(error, "write", path);
  if (write_and_close(file, contents) && rename(temporary, path) == 0) return true;
  fail_with_errno(error, "write", path);
  unlink(temporary);
  return false;
}

bool ft_is_directory(const char *path) {
  struct stat status;
  return stat(path, &status) == 0 && S_ISDIR(status.st_mode);
}

bool ft_make_directories(const char *path, ft_error *error) {
  char prefix[PATH_MAX];
  const size_t length = strlen(path);
  if (length >= sizeof prefix) return FT_FAIL(error, FT_SYSTEM, "cannot create %s: the path is too long", path);
  for (size_t end = 1; end <= length; end++) {
    if (path[end] != '/' && path[end] != '\0') continue;
    memcpy(prefix, path, end);
    prefix[end] = '\0';
    if (!ft_is_directory(prefix) && mkdir(prefix, 0777) != 0 && errno != EEXIST)
      return fail_with_errno(error, "create", prefix);
  }
  return ft_is_directory(path) || FT_FAIL(error, FT_SYSTEM, "cannot create %s: a file is in the way", path);
}

static int is_visible(const struct dirent *entry) { return entry->d_name[0] != '.'; }

static int in_byte_order(const struct dirent **a, const struct dirent **b) {
  return strcmp((*a)->d_name, (*b)->d_name);
}

bool ft_list_directory(const char *path, bool (*visit)(const char *entry, void *context, ft_error *error),
                       void *context, ft_error *error) {
  struct dirent **entries = NULL;
  const int count = scandir(path, &entries, is_visible, in_byte_order);
  if (count < 0) return fail_with_errno(error, "list", path);
  bool ok = true;
  for (int i = 0; i < count; i++) {
    char entry[PATH_MAX + NAME_MAX + 2];
    snprintf(entry, sizeof entry, "%s/%s", path, entries[i]->d_name);
    ok = ok && visit(entry, context, error);
    free(entries[i]);
  }
  free(entries);
  return ok;
}

bool ft_ends_with(const char *text, const char *suffix) {
  const size_t length = strlen(text), suffix_length = strlen(suffix);
  return length >= suffix_length && strcmp(text + length - suffix_length, suffix) == 0;
}

const char *ft_environment(const char *name) {
  const char *value = getenv(name);
  return value && *value ? value : NULL;
}
