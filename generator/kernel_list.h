// A text file that names kernels, one to a line. docs/packs.md gives its form.
#ifndef FLASHT_KERNEL_LIST_H
#define FLASHT_KERNEL_LIST_H

#include <stddef.h>

#include "generator/key.h"
#include "generator/overrides.h"

typedef struct {
  ft_key key;
  ft_overrides overrides;
  int line;  // 0 if it is from no file
} ft_request;

typedef struct {
  ft_request *at;  // from malloc
  size_t count;
} ft_kernel_list;

bool ft_add_request(ft_kernel_list *list, const ft_request *request, ft_error *error);

// Adds to `list`. A failure names the file and the line.
bool ft_read_kernel_list(const char *path, ft_kernel_list *list, ft_error *error);

// Appends a line, unless the file has that kernel already. Several processes may do so at once.
bool ft_record_kernel(const char *path, const ft_key *key, const char *overrides, ft_error *error);

#endif
