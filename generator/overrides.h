// Schedule overrides, as text. The templates give the names and values their meaning.
#ifndef FLASHT_OVERRIDES_H
#define FLASHT_OVERRIDES_H

#include "generator/error.h"

// Lower-case name=value pairs, sorted, with one space between them.
typedef struct {
  char text[1024];
} ft_overrides;

// What FLASHT_PLAIN asks for, and packs carry beside each kernel.
#define FT_PLAIN_OVERRIDES "start=plain"

// Pairs are separated by commas, semicolons or white space, and a name has one value. `text` may be NULL.
bool ft_parse_overrides(const char *text, ft_overrides *overrides, ft_error *error);

// Whether each pair of `wanted` stands in `first` or in `second`.
bool ft_pairs_within(const char *wanted, const char *first, const char *second);

// The rest of `text` from the pair that has this name on, or NULL.
const char *ft_find_pair(const char *text, const char *name);

// Whether a whole schedule is outside the accuracy rule. A pack-only build has no templates to ask.
bool ft_is_inexact(const char *schedule);

#endif
