// A text file that names kernels, one to a line. docs/packs.md gives its form.
#ifndef FLASHT_KERNEL_LIST_H
#define FLASHT_KERNEL_LIST_H

#include <stddef.h>

#include "generator/key.h"
#include "generator/overrides.h"

// Begins a line that gives a mod's text.
#define FT_DEFINE "define"

enum { FT_LIST_MAX_BYTES = 16 << 20, FT_LIST_MAX_KERNELS = 1 << 16, FT_MARK_BYTES = 3 };

typedef struct {
  ft_key key;
  ft_overrides overrides;
  const char *file;  // borrowed; NULL if it is from none
  int line;
} ft_request;

typedef struct {
  ft_request *at;  // from malloc
  size_t count;
} ft_kernel_list;

bool ft_add_request(ft_kernel_list *list, const ft_request *request, ft_error *error);

// These add to `list`. A failure names the file and the line. A NUL must follow the `size` bytes of `text`.
bool ft_parse_kernel_list(const char *name, const char *text, size_t size, ft_kernel_list *list, ft_error *error);
bool ft_read_kernel_list(const char *path, ft_kernel_list *list, ft_error *error);

// Of UTF-8's byte order.
bool ft_starts_with_mark(const char *text);

// Past the line's ending, whichever kind it is.
const char *ft_next_line(const char *text);

#endif
