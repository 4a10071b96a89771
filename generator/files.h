#ifndef FLASHT_FILES_H
#define FLASHT_FILES_H

#include <stddef.h>

#include "generator/error.h"

// `data` comes from malloc.
typedef struct {
  char *data;
  size_t size;
} ft_bytes;

// Reads a whole regular file of at most `limit` bytes, and puts a NUL after it.
bool ft_read_file(const char *path, size_t limit, ft_bytes *contents, ft_error *error);

// Readers see the old file or the new one, never part of either.
bool ft_write_file(const char *path, ft_bytes contents, ft_error *error);

bool ft_make_directories(const char *path, ft_error *error);

bool ft_is_directory(const char *path);

// Calls `visit` with the path of each entry that is not hidden, in byte order, until one fails.
bool ft_list_directory(const char *path, bool (*visit)(const char *entry, void *context, ft_error *error),
                       void *context, ft_error *error);

bool ft_ends_with(const char *text, const char *suffix);

// An environment variable, or NULL if it is unset or empty.
const char *ft_environment(const char *name);

#endif
