// Stands in for emit.c, pack.c and tune/ in a pack-only build.
#include "cli/commands.h"

bool command_emit(const options *given, ft_error *error) {
  (void)given;
  return FT_FAIL(error, FT_NO_KERNEL, "this build is pack-only and has no generator: use one built with FLASHT_JIT=ON");
}

bool command_pack(const options *given, ft_error *error) { return command_emit(given, error); }

bool command_tune(const options *given, ft_error *error) { return command_emit(given, error); }
