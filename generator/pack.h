// Packs: compiled kernels in one file. docs/packs.md gives the format.
#ifndef FLASHT_PACK_H
#define FLASHT_PACK_H

#include <stdint.h>

#include "generator/files.h"

#define FT_PACK_MAGIC "FLASHTPK"
enum {
  FT_PACK_VERSION = 1,
  FT_PACK_HEADER_BYTES = 40,
  FT_PACK_CHECKSUM_AT = 32,
  FT_PACK_MAX_BYTES = 2000 << 20,
  FT_MAX_CUBIN_BYTES = 64 << 20,
};

// The texts that describe a kernel.
typedef enum {
  FT_KEY,
  FT_OVERRIDES,  // what was asked for when it was built
  FT_SCHEDULE,
  FT_RECORD,
  FT_TEMPLATES,  // their digest
  FT_COMPILER,
  FT_RESOURCES,
  FT_MASK_MOD_TEXT,  // a writer may leave these two NULL
  FT_SCORE_MOD_TEXT,
  FT_TAG_COUNT,
} ft_tag;

extern const char *const ft_tag_names[FT_TAG_COUNT];

typedef struct {
  const char *text[FT_TAG_COUNT];
  uint32_t cubin;  // kernels that compile to the same code share one
} ft_entry;

typedef struct {
  const char *compressed;
  uint32_t compressed_size, size;
} ft_stored_cubin;

typedef struct {
  char *name;
  ft_bytes file;      // everything below points into it
  ft_entry *entries;  // sorted by key, then by overrides
  ft_stored_cubin *cubins;
  uint32_t entry_count, cubin_count;
} ft_pack;

// Verifies every byte. The pack takes over `file`, even on failure.
bool ft_open_pack(ft_bytes file, const char *name, ft_pack *pack, ft_error *error);
bool ft_read_pack(const char *path, ft_pack *pack, ft_error *error);
void ft_close_pack(ft_pack *pack);

// The position of the first entry whose key is not below `key`.
uint32_t ft_seek_key(const ft_pack *pack, const char *key);

bool ft_unpack_cubin(const ft_pack *pack, const ft_entry *entry, ft_bytes *cubin, ft_error *error);

// Sorts `entries` in place. The same input always gives the same bytes.
bool ft_encode_pack(ft_entry *entries, uint32_t entry_count, const ft_bytes *cubins, uint32_t cubin_count,
                    ft_bytes *file, ft_error *error);

// Of the header before the checksum's own place, and of the index.
uint64_t ft_index_checksum(const char *file, size_t index_bytes);

int ft_compare_entries(const void *a, const void *b);

#endif
