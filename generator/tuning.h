// Tuning tables: kernel lists whose rows give each key its measured schedule. docs/tuning.md gives their form.
#ifndef FLASHT_TUNING_H
#define FLASHT_TUNING_H

#include <stdint.h>

#include "generator/kernel_list.h"

typedef struct {
  const char *name;
  ft_kernel_list rows;  // in no particular order
} ft_tuning_table;

// FLASHT_TUNING's table, which may be empty, and then the built-in one.
typedef struct {
  ft_tuning_table tables[2];
} ft_tuning;

// Read once, so that a process's kernels all follow the same tables.
const ft_tuning *ft_get_tuning(ft_error *error);

// Free `rows->at` whether or not this succeeds. A failure names the line.
bool ft_parse_tuning(const char *name, const char *text, size_t size, ft_kernel_list *rows, ft_error *error);

// The rest of the schedule's text from its family's pair on, or nothing.
const char *ft_family_of(const ft_request *row);

// A plainer key lacks some of the features, but has the same number formats.
typedef enum { FT_OTHER_KEY, FT_PLAINER_KEY, FT_SAME_KEY } ft_kinship;
ft_kinship ft_kinship_of(const ft_request *row, const ft_key *key);

// Whether two rows are for the same key and family, so that a table can hold only one of them.
bool ft_rows_clash(const ft_request *first, const ft_request *second);

// Covers the schedules that the tables have for this key and the plainer ones.
uint64_t ft_hash_tuning(const ft_tuning *tuning, const ft_key *key, uint64_t seed);

#endif
