#include "generator/hash.h"

#include <string.h>

#define XXH_INLINE_ALL
#include <xxhash.h>

uint64_t ft_hash(const void *data, size_t size, uint64_t seed) { return XXH3_64bits_withSeed(data, size, seed); }

uint64_t ft_hash_text(const char *text, uint64_t seed) { return ft_hash(text, strlen(text) + 1, seed); }
