// The mods that a command line names.
#ifndef FLASHT_CLI_MODS_H
#define FLASHT_CLI_MODS_H

#include "generator/mod.h"

// Takes a mod's text, or the name of a .lua file. Gives the canonical text, which lasts as long as the process.
bool take_mod(const char *argument, ft_mod_kind kind, const char **text, ft_error *error);

// Runs the file, and calls the function that it returns on stand-ins that note each operation. Free `text`.
bool trace_lua_mod(const char *path, ft_mod_kind kind, char **text, ft_error *error);

#endif
