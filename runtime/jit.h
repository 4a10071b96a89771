// Kernels that no pack has: from the disk cache, or compiled now. jit_absent.c stands in for this in a pack-only build.
#ifndef FLASHT_JIT_H
#define FLASHT_JIT_H

#include "generator/key.h"
#include "generator/pack.h"

// The digest of the templates under FLASHT_TEMPLATES, or NULL if the built-in ones are in force.
bool ft_edited_templates(const char **digest, ft_error *error);

// Opens the cached pack of this one kernel. A missing or damaged entry is simply not found.
bool ft_find_cached(const ft_key *key, const char *overrides, ft_pack *pack);

// Whether ft_compile should succeed, found out without compiling.
bool ft_can_compile(const ft_key *key, const char *overrides, ft_error *error);

// Gives a pack of this one kernel, and stores it in the disk cache if that is writable.
bool ft_compile(const ft_key *key, const char *overrides, ft_pack *pack, ft_error *error);

void ft_suit_compiler_to_driver(int cuda_version);

#endif
