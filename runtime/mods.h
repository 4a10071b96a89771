// A problem's mods: their texts, and the tables that they read.
#ifndef FLASHT_MODS_H
#define FLASHT_MODS_H

#include "generator/mod.h"
#include "runtime/flasht.h"

const flasht_mod *ft_given_mod(const flasht_problem *problem, ft_mod_kind kind);

// NULL if there is none, or if its text has a mistake.
const ft_mod *ft_mod_of(const flasht_problem *problem, ft_mod_kind kind);

// The number that a score_mod's result is last multiplied by, or else 1. It is NaN in place of an infinity.
double ft_last_factor(const flasht_problem *problem);

bool ft_has_table_gradients(const flasht_problem *problem);

// Pointers may still be NULL.
bool ft_check_mods(const flasht_problem *problem, ft_error *error);

// The tables that the mods read, and the gradients that this pass adds to.
typedef struct {
  struct {
    char name[24];
    const void *data;
    int alignment;
  } at[(FT_MOD_KINDS + 1) * FT_MOD_TABLES];
  int count;
} ft_tables;
void ft_list_tables(const flasht_problem *problem, ft_tables *tables);

#endif
