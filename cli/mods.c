#include "cli/mods.h"

#include <stdlib.h>

#include "generator/files.h"

bool take_mod(const char *argument, ft_mod_kind kind, const char **text, ft_error *error) {
  char *traced = NULL;
  if (ft_ends_with(argument, ".lua") && !trace_lua_mod(argument, kind, &traced, error)) return false;
  const ft_mod *mod = ft_intern_mod(traced ? traced : argument, kind, error);
  const ft_mod *first = mod ? ft_find_mod(mod->digest, kind) : NULL;
  free(traced);
  *text = first ? first->text : NULL;
  return first != NULL;
}
