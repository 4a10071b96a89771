#ifndef FLASHT_FUZZ_HARNESS_H
#define FLASHT_FUZZ_HARNESS_H

#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "generator/files.h"

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size);

// Whether the reader took the input. A seed must be taken.
bool read_input(ft_bytes input);

#define REQUIRE(condition) \
  ((condition) ? (void)0 : (fprintf(stderr, "%s:%d: %s\n", __FILE__, __LINE__, #condition), abort()))

// With a NUL after it, as ft_read_file gives.
static inline ft_bytes copy_of(const void *data, size_t size) {
  ft_bytes copy = {calloc(size + 1, 1), size};
  REQUIRE(copy.data);
  memcpy(copy.data, data, size);
  return copy;
}

#endif
