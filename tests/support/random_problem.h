// Seeded random kernels and problems. FLASHT_TEST_SEED picks another sample.
#ifndef TESTS_RANDOM_PROBLEM_H
#define TESTS_RANDOM_PROBLEM_H

#include "tests/support/kernel_test.h"

void reseed(int index);
int below(int limit);

#define PICK(type, ...) ((type[]){__VA_ARGS__})[below(sizeof((type[]){__VA_ARGS__}) / sizeof(type))]

#define MAYBE_SET(end, name, ...) \
  if (below(2)) (end) += sprintf(end, " %s=%s", name, PICK(const char *, __VA_ARGS__))

// Which features are on belongs to the kernel. Their values change with each problem.
typedef struct {
  flasht_problem problem;
  int block_m, block_n;
  bool ragged, cache, paged;
  char schedule[256];
} kernel_choice;

// Everything but the schedule and the cache.
void draw_key(kernel_choice *choice);

// With lengths about the edges of the choice's tiles.
bool has_a_plan(const kernel_choice *choice);
workload draw_workload(const kernel_choice *choice);

#endif
