#include "generator/files.h"

#include <dirent.h>
#include <errno.h>
#include <fcntl.h>
#include <limits.h>
#include <signal.h>
#include <stdatomic.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>
#include <time.h>
#include <unistd.h>

bool ft_fail_with_errno(ft_error *error, const char *action, const char *path) {
  return FT_FAIL(error, FT_SYSTEM, "cannot %s %s: %s", action, path, strerror(errno));
}

static bool over_limit(const char *path, size_t limit, ft_error *error) {
  return FT_FAIL(error, FT_SYSTEM, "cannot read %s: it is over the limit of %zu bytes", path, limit);
}

// `expected` is only a hint, since a pipe has no size. Free `contents->data` whether or not this succeeds.
static bool read_to_end(int file, const char *path, size_t expected, size_t limit, ft_bytes *contents,
                        ft_error *error) {
  for (size_t room = 0;;) {
    if (contents->size == room) {
      room = room ? 2 * room : expected + 1;
      char *grown = realloc(contents->data, room);
      if (!grown) return FT_OUT_OF_MEMORY(error);
      contents->data = grown;
    }
    const ssize_t count = read(file, contents->data + contents->size, room - contents->size);
    if (count < 0 && errno != EINTR) return ft_fail_with_errno(error, "read", path);
    if (count == 0) break;
    if (count > 0) contents->size += (size_t)count;
    if (contents->size > limit) return over_limit(path, limit, error);
  }
  contents->data[contents->size] = '\0';
  return true;
}

static bool check_readable(int file, const char *path, size_t limit, bool streams, struct stat *status,
                           ft_error *error) {
  if (fstat(file, status) != 0) return ft_fail_with_errno(error, "read", path);
  if (S_ISDIR(status->st_mode)) return FT_FAIL(error, FT_SYSTEM, "cannot read %s: it is a directory", path);
  if (S_ISREG(status->st_mode)) return (size_t)status->st_size <= limit || over_limit(path, limit, error);
  // Of the devices, only a terminal and an empty one such as /dev/null come to an end.
  char first = 0;
  const bool device = S_ISCHR(status->st_mode) || S_ISBLK(status->st_mode);
  return (streams && (!device || isatty(file) || read(file, &first, 1) == 0)) ||
         FT_FAIL(error, FT_SYSTEM, "cannot read %s: it is not a regular file%s", path, streams ? " or a pipe" : "");
}

static bool read_and_close(int file, const char *path, size_t limit, bool streams, ft_bytes *contents,
                           ft_error *error) {
  if (file < 0) return ft_fail_with_errno(error, "read", path);
  struct stat status;
  ft_bytes whole = {0};
  const bool ok = check_readable(file, path, limit, streams, &status, error) &&
                  read_to_end(file, path, (size_t)status.st_size, limit, &whole, error);
  close(file);
  if (ok) *contents = whole;
  else free(whole.data);
  return ok;
}

bool ft_read_file(const char *path, size_t limit, ft_bytes *contents, ft_error *error) {
  // Without O_NONBLOCK, opening a FIFO would hang.
  return read_and_close(open(path, O_RDONLY | O_CLOEXEC | O_NONBLOCK), path, limit, false, contents, error);
}

bool ft_is_dash(const char *path) { return strcmp(path, "-") == 0; }

const char *ft_input_name(const char *path) { return ft_is_dash(path) ? "standard input" : path; }

bool ft_read_input(const char *path, size_t limit, ft_bytes *contents, ft_error *error) {
  const int file = ft_is_dash(path) ? fcntl(STDIN_FILENO, F_DUPFD_CLOEXEC, 0) : open(path, O_RDONLY | O_CLOEXEC);
  return read_and_close(file, ft_input_name(path), limit, true, contents, error);
}

bool ft_write_all(int file, ft_bytes contents) {
  for (size_t done = 0; done < contents.size;) {
    const ssize_t count = write(file, contents.data + done, contents.size - done);
    if (count < 0 && errno != EINTR) return false;
    if (count > 0) done += (size_t)count;
  }
  return true;
}

int ft_directory_length(const char *path) {
  const char *slash = strrchr(path, '/');
  return slash ? (int)(slash + 1 - path) : 0;
}

typedef struct {
  char path[PATH_MAX + 64];
} temporary_file;

static int create_beside(const char *path, temporary_file *temporary) {
  // The time keeps names apart where containers with equal process ids share a directory.
  static atomic_uint serial;
  struct timespec now;
  clock_gettime(CLOCK_REALTIME, &now);
  snprintf(temporary->path, sizeof temporary->path, "%.*s.flasht-%d-%u-%ld.tmp", ft_directory_length(path), path,
           getpid(), serial++, now.tv_nsec);
  return open(temporary->path, O_WRONLY | O_CREAT | O_EXCL | O_CLOEXEC, 0666);
}

bool ft_can_create_beside(const char *path) {
  temporary_file temporary;
  const int file = create_beside(path, &temporary);
  if (file < 0) return false;
  close(file);
  return unlink(temporary.path) == 0;
}

// As far as this user and this file system allow.
static void inherit_access(int file, const char *path) {
  struct stat old;
  if (lstat(path, &old) != 0 || !S_ISREG(old.st_mode)) return;
  const bool same_group = fchown(file, old.st_uid, old.st_gid) == 0 || fchown(file, (uid_t)-1, old.st_gid) == 0;
  fchmod(file, old.st_mode & (same_group ? 0777 : 0757));
}

static bool replace_file(const char *path, ft_bytes contents, ft_error *error) {
  temporary_file temporary;
  const int file = create_beside(path, &temporary);
  if (file < 0) return ft_fail_with_errno(error, "write", path);
  inherit_access(file, path);
  const bool written = ft_write_all(file, contents) && (fsync(file) == 0 || errno == EINVAL);
  if (close(file) == 0 && written && rename(temporary.path, path) == 0) return true;
  ft_fail_with_errno(error, "write", path);
  unlink(temporary.path);
  return false;
}

bool ft_write_file(const char *path, ft_bytes contents, ft_error *error) {
  // An interruption waits until no temporary file is left.
  sigset_t every, before;
  sigfillset(&every);
  pthread_sigmask(SIG_BLOCK, &every, &before);
  const bool ok = replace_file(path, contents, error);
  pthread_sigmask(SIG_SETMASK, &before, NULL);
  return ok;
}

bool ft_same_file(const struct stat *first, const struct stat *second) {
  return first->st_dev == second->st_dev && first->st_ino == second->st_ino;
}

bool ft_input_is(const char *path, const struct stat *file) {
  struct stat input;
  return path && (ft_is_dash(path) ? fstat(STDIN_FILENO, &input) : stat(path, &input)) == 0 &&
         ft_same_file(&input, file);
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
      return ft_fail_with_errno(error, "create", prefix);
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
  if (count < 0) return ft_fail_with_errno(error, "list", path);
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
