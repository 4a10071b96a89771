// A launch record travels with each cubin and says how to run it. docs/packs.md gives its text form.
#ifndef FLASHT_RECORD_H
#define FLASHT_RECORD_H

#include <stdint.h>

#include "runtime/problem.h"

enum { FT_MAX_LAUNCHES = 4 };

// Packs depend on these rules: one may be added, but none may change its meaning.
typedef enum {
  FT_GRID_PERSISTENT,     // one CTA for each SM, or for each block if those are fewer
  FT_GRID_ONE_IF_QUEUED,  // one CTA if there are more blocks than SMs, or else no launch
  FT_GRID_PER_BLOCK,      // one CTA for each block
  FT_GRID_PER_SM,         // one CTA for each SM
} ft_grid_rule;

typedef struct {
  char entry[96];
  ft_grid_rule grid;
  uint32_t block_m, threads, shared_bytes;
  uint32_t overlap;  // the kernel waits for its predecessor by itself, so it may start early
} ft_launch;

typedef struct {
  uint32_t columns, rows;  // 0 if the tensor has no map
} ft_box;

typedef struct {
  uint32_t workspace_bytes, workspace_per_sequence;
  ft_box boxes[FT_TENSOR_COUNT];
  ft_launch launches[FT_MAX_LAUNCHES];
  int launch_count;
} ft_record;

// Refuses whatever it does not know, since that is from a later release and may matter.
bool ft_parse_record(const char *text, ft_record *record, ft_error *error);

size_t ft_workspace_bytes(const ft_record *record, const flasht_problem *problem);

#endif
