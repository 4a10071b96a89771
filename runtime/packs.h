// The packs that lookup searches: those of FLASHT_PACKS, then those added through the API.
#ifndef FLASHT_PACKS_H
#define FLASHT_PACKS_H

#include "generator/pack.h"

typedef struct {
  const ft_pack *pack;
  const ft_entry *entry;  // NULL if there is none
  bool withheld;          // an inexact kernel would have served, had the call asked for one
} ft_match;

// As ft_read_pack, for a path that a user gave, which may be a pipe.
bool ft_read_named_pack(const char *path, ft_pack *pack, ft_error *error);

// `path` is a pack, or a directory of *.pack files.
bool ft_add_packs(const char *path, ft_error *error);

// Takes over `file`.
bool ft_add_pack_bytes(ft_bytes file, ft_error *error);

// Prefers a kernel built with just these overrides to one whose schedule happens to agree with them.
// A kernel that is outside the accuracy rule serves only overrides that ask for that.
// `templates` is a digest that it must have, or NULL for any. Fails only if FLASHT_PACKS names a bad pack.
bool ft_search_packs(const char *key, const char *overrides, const char *templates, bool skips_version_1,
                     ft_match *match, ft_error *error);

// Calls `visit` for each pack, in search order.
bool ft_list_packs(void (*visit)(const ft_pack *pack), ft_error *error);

#endif
