#include "runtime/mods.h"

#include <math.h>
#include <stdio.h>

_Static_assert((int)FT_MOD_TABLES == FLASHT_MOD_TABLES && (int)FT_MOD_INTEGERS == FLASHT_MOD_INTEGERS &&
                   (int)FT_MOD_FLOATS == FLASHT_MOD_FLOATS,
               "the parser's limits are the header's");

const flasht_mod *ft_given_mod(const flasht_problem *problem, ft_mod_kind kind) {
  return kind == FT_MASK_MOD ? &problem->mask_mod : &problem->score_mod;
}

const ft_mod *ft_mod_of(const flasht_problem *problem, ft_mod_kind kind) {
  const char *text = ft_given_mod(problem, kind)->text;
  ft_error ignored;
  return text ? ft_intern_mod(text, kind, &ignored) : NULL;
}

double ft_last_factor(const flasht_problem *problem) {
  const ft_mod *mod = ft_mod_of(problem, FT_SCORE_MOD);
  const ft_node *number = mod ? ft_last_product(mod).number : NULL;
  if (!number) return 1;
  const bool is_literal = number->operation == FT_LITERAL;
  if (number->type != FT_FLOAT) return (float)(is_literal ? number->value : problem->score_mod.integers[number->value]);
  const float factor = is_literal ? ft_float_of(number) : problem->score_mod.floats[number->value];
  return isfinite(factor) ? factor : NAN;
}

bool ft_has_table_gradients(const flasht_problem *problem) {
  bool any = false;
  for (int i = 0; i < FT_MOD_TABLES; i++) any |= problem->d_tables[i] != NULL;
  return any && problem->pass == FLASHT_BACKWARD;
}

static void list(ft_tables *tables, const char *holder, const char *field, int number, const void *data,
                 int alignment) {
  snprintf(tables->at[tables->count].name, sizeof tables->at->name, "%s%stables[%d]", holder, field, number % 10);
  tables->at[tables->count].data = data, tables->at[tables->count++].alignment = alignment;
}

void ft_list_tables(const flasht_problem *problem, ft_tables *tables) {
  tables->count = 0;
  for (ft_mod_kind kind = 0; kind < FT_MOD_KINDS; kind++) {
    const ft_mod *mod = ft_mod_of(problem, kind);
    for (int i = 0; mod && i < FT_MOD_TABLES; i++) {
      if (!mod->tables[i].axes) continue;
      list(tables, ft_mod_names[kind], ".", i, ft_given_mod(problem, kind)->tables[i].data,
           ft_bytes_of(mod->tables[i].element));
      if (kind == FT_SCORE_MOD && problem->pass == FLASHT_BACKWARD && problem->d_tables[i])
        list(tables, "d", "_", i, problem->d_tables[i], sizeof(float));
    }
  }
}

static bool check_sizes(const flasht_problem *problem, ft_mod_kind kind, ft_error *error) {
  const flasht_mod *given = ft_given_mod(problem, kind);
  const ft_mod *mod = ft_intern_mod(given->text, kind, error);
  for (int i = 0; mod && i < FT_MOD_TABLES; i++) {
    int64_t elements = 1;
    for (int axis = 0; axis < mod->tables[i].axes; axis++)
      if ((elements *= given->tables[i].sizes[axis]) < 1 || elements > INT32_MAX)
        return FT_FAIL(error, FT_INVALID,
                       "%s.tables[%d].sizes[%d] is %d: each index needs a size, and a table has from 1 to 2^31 - 1 "
                       "elements",
                       ft_mod_names[kind], i, axis, given->tables[i].sizes[axis]);
  }
  return mod != NULL;
}

bool ft_check_mods(const flasht_problem *problem, ft_error *error) {
  if (problem->mask_mod.text && problem->kv_length > 1 << 24)
    return FT_FAIL(error, FT_UNSUPPORTED, "mask_mod takes sequences of at most 2^24 keys, and kv_length is %lld",
                   (long long)problem->kv_length);
  for (ft_mod_kind kind = 0; kind < FT_MOD_KINDS; kind++)
    if (ft_given_mod(problem, kind)->text && !check_sizes(problem, kind, error)) return false;
  const ft_mod *mod = ft_has_table_gradients(problem) ? ft_mod_of(problem, FT_SCORE_MOD) : NULL;
  for (int i = 0; mod && i < FT_MOD_TABLES; i++)
    if (problem->d_tables[i] && mod->tables[i].axes && !ft_is_float_table(mod, i))
      return FT_FAIL(error, FT_INVALID, "d_tables[%d] is set, and score_mod's t%d holds no floats", i, i);
  ft_tables tables;
  ft_list_tables(problem, &tables);
  for (int i = 0; i < tables.count; i++)
    if ((uintptr_t)tables.at[i].data % (uintptr_t)tables.at[i].alignment != 0)
      return FT_FAIL(error, FT_INVALID, "%s (%p) is not aligned to %d bytes", tables.at[i].name, tables.at[i].data,
                     tables.at[i].alignment);
  return true;
}
