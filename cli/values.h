// Numbers and lists, as people type them. What could be read in two ways is refused.
#ifndef FLASHT_VALUES_H
#define FLASHT_VALUES_H

#include <stdint.h>

#include "generator/error.h"

// Distinct values, in the order given.
typedef struct {
  int values[64];
  int count;
} int_list;

bool has_value(const int_list *list, int value);
bool add_value(int_list *list, int value, ft_error *error);

// Adds each item of the text.
bool parse_list(const char *text, bool (*parse)(const char *, int *, ft_error *), int_list *list, ft_error *error);

// From 0 to INT32_MAX. k and M are powers of 1,024.
bool parse_count(const char *text, int64_t *count, ft_error *error);
bool parse_dimension(const char *text, int *dimension, ft_error *error);

// Finite.
bool parse_real(const char *text, double *value, ft_error *error);
bool parse_time(const char *text, double *seconds, ft_error *error);

// An unbounded side is -1.
bool parse_window(const char *text, int64_t sides[2], ft_error *error);
bool parse_tile(const char *text, int64_t sizes[2], ft_error *error);

#endif
