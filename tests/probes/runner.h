// Compiles probes.cu and launches its kernels, on whichever driver the environment names.
#ifndef TESTS_PROBE_RUNNER_H
#define TESTS_PROBE_RUNNER_H

#include "tests/support/kernel_test.h"

enum { LOG_COLUMNS = 256, LOG_ROWS = 384, OUT_ELEMENTS = 2 * 40 * 3 * 72 };

typedef struct {
  uint32_t log[LOG_ROWS * LOG_COLUMNS];  // all ones where nothing was written
  uint16_t out[OUT_ELEMENTS];
} probe_result;

bool run_probe(const char *entry, int threads, probe_result *result, ft_error *error);

#endif
