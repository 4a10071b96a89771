// Keeps a long stage from being silent, and a short one from being noisy.
#ifndef FLASHT_PROGRESS_H
#define FLASHT_PROGRESS_H

#include <stddef.h>

typedef struct {
  const char *verb;  // such as "planned"
  size_t count;
  double last_said;
} progress;

progress begin_progress(const char *verb, size_t count);

// Writes to standard error, at most once in two seconds.
void report_progress(progress *stage, size_t done);

#endif
