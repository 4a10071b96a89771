// Evaluates mods in float64, apart from the templates that print them, and makes up values for them.
#ifndef FLASHT_CHECK_MODS_H
#define FLASHT_CHECK_MODS_H

#include "runtime/mods.h"

// With its derivative by the score.
typedef struct {
  double value, slope;
} dual;

// `values` points at host memory. `place` is indexed by ft_variable, and its score is not used.
dual evaluate_mod(const ft_mod *mod, const flasht_mod *values, const int64_t place[FT_VARIABLE_COUNT], double score);

// Gives every number a value, and every table that the text reads a size and `data`.
void make_up_mod(flasht_problem *problem, ft_mod_kind kind, const void *data);

size_t table_bytes(const ft_mod *mod, const flasht_mod *values, int table);

// Integers rise from 0 to 7, as the numbers of documents do. The rest is random.
void fill_table(const ft_mod *mod, const flasht_mod *values, int table, void *memory, uint64_t *state);

#endif
