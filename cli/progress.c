#include "cli/progress.h"

#include <stdio.h>

#include "check/gpu.h"

enum { QUIET_SECONDS = 2 };

progress begin_progress(const char *verb, size_t count) { return (progress){verb, count, seconds_now()}; }

void report_progress(progress *stage, size_t done) {
  if (seconds_now() - stage->last_said < QUIET_SECONDS) return;
  fprintf(stderr, "%s %zu of %zu kernels\n", stage->verb, done, stage->count);
  stage->last_said = seconds_now();
}
