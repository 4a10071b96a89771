#include "cli/mods.h"

#include <stdlib.h>
#include <string.h>
#include <strings.h>

bool take_mod(const char *argument, ft_mod_kind kind, const char **text, ft_error *error) {
  char *traced = NULL;
  const char *extension = strrchr(argument, '.');
  if (extension && strcasecmp(extension, ".lua") == 0 && !trace_lua_mod(argument, kind, &traced, error)) return false;
  const ft_mod *mod = ft_intern_mod(traced ? traced : argument, kind, error);
  const ft_mod *first = mod ? ft_find_mod(mod->digest, kind) : NULL;
  free(traced);
  *text = first ? first->text : NULL;
  return first != NULL;
}
