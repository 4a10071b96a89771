// Stands in for emit.c, pack.c, draw.c, lua_mod.c and tune/ in a pack-only build.
#include <stddef.h>

#include "cli/commands.h"
#include "cli/mods.h"

bool command_emit(const options *given, ft_error *error) {
  (void)given;
  return FT_FAIL(error, FT_NO_KERNEL, "this build is pack-only and has no generator: use one built with FLASHT_JIT=ON");
}

bool command_pack(const options *given, ft_error *error) { return command_emit(given, error); }

bool command_draw(const options *given, ft_error *error) { return command_emit(given, error); }

bool trace_lua_mod(const char *path, ft_mod_kind kind, char **text, ft_error *error) {
  (void)kind, *text = NULL;
  return FT_FAIL(error, FT_NO_KERNEL, "this build is pack-only and has no Lua to run %s: give the mod's text", path);
}

bool command_tune(const options *given, ft_error *error) { return command_emit(given, error); }
