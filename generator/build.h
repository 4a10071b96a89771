// The one path from a key to a compiled kernel, for packs and for the JIT alike.
#ifndef FLASHT_BUILD_H
#define FLASHT_BUILD_H

#include "generator/key.h"
#include "generator/nvrtc.h"
#include "generator/pack.h"
#include "generator/render.h"

typedef struct {
  ft_key_text key;
  const char *overrides;           // borrowed
  const char *mods[FT_MOD_KINDS];  // their texts, or NULL
  ft_rendering source;
  ft_bytes cubin;
  ft_resources resources;
  char resources_text[96];
} ft_build;

// Plans and prints the kernel. Call ft_end_build whether or not this succeeds.
bool ft_begin_build(const ft_key *key, const char *overrides, ft_build *build, ft_error *error);

bool ft_compile_build(ft_build *build, ft_error *error);

// The pack entry for a compiled build, which it points into.
bool ft_describe_build(ft_build *build, uint32_t cubin, ft_entry *entry, ft_error *error);

void ft_end_build(ft_build *build);

// All three steps, giving the bytes of a pack of one kernel.
bool ft_build_single_pack(const ft_key *key, const char *overrides, ft_bytes *file, ft_error *error);

#endif
