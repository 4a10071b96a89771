#ifndef FLASHT_FILES_H
#define FLASHT_FILES_H

#include <stddef.h>
#include <sys/stat.h>

#include "generator/error.h"

// `data` comes from malloc.
typedef struct {
  char *data;
  size_t size;
} ft_bytes;

// Reads a whole regular file of at most `limit` bytes, and puts a NUL after it.
bool ft_read_file(const char *path, size_t limit, ft_bytes *contents, ft_error *error);

// Likewise for a path that a user gave, which may also be a pipe, or "-" for standard input.
bool ft_read_input(const char *path, size_t limit, ft_bytes *contents, ft_error *error);

bool ft_is_dash(const char *path);

// What messages call such a path.
const char *ft_input_name(const char *path);

// Whether such a path, which may be NULL, leads to this file.
bool ft_input_is(const char *path, const struct stat *file);

bool ft_same_file(const struct stat *first, const struct stat *second);

// Replaces whatever has this name, a link too, and keeps a file's owner and permissions. Readers see the old file or
// the new one, never part of either.
bool ft_write_file(const char *path, ft_bytes contents, ft_error *error);

// These two leave the cause of a failure in errno.
bool ft_write_all(int file, ft_bytes contents);
bool ft_can_create_beside(const char *path);

// Says "cannot ACTION PATH" with errno's text, and returns false.
bool ft_fail_with_errno(ft_error *error, const char *action, const char *path);

// Up to and with the last slash.
int ft_directory_length(const char *path);

bool ft_make_directories(const char *path, ft_error *error);

bool ft_is_directory(const char *path);

// Calls `visit` with the path of each entry that is not hidden, in byte order, until one fails.
bool ft_list_directory(const char *path, bool (*visit)(const char *entry, void *context, ft_error *error),
                       void *context, ft_error *error);

bool ft_ends_with(const char *text, const char *suffix);

// An environment variable, or NULL if it is unset or empty.
const char *ft_environment(const char *name);

#endif
