#ifndef FLASHT_HASH_H
#define FLASHT_HASH_H

#include <stddef.h>
#include <stdint.h>

// XXH3, 64 bits. Pass one result as the next seed to cover several pieces.
uint64_t ft_hash(const void *data, size_t size, uint64_t seed);

// Covers the terminating NUL, so that pieces cannot run into each other.
uint64_t ft_hash_text(const char *text, uint64_t seed);

#endif
