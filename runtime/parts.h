// Which tiles of keys the backward pass splits, so that they fill the GPU. templates/backward/parts.cu is the other
// half.
#ifndef FLASHT_PARTS_H
#define FLASHT_PARTS_H

#include "runtime/record.h"

typedef struct {
  int64_t count;   // of each split tile, or the most in a ragged batch; 1 if none is split
  int64_t heads;   // the last KV heads of a dense batch, whose tiles are split
  int64_t visits;  // that a ragged sequence's tiles must exceed, to be split
  int64_t tiles;   // that have sums in the workspace
} ft_parts;

// Exact for a dense batch, and an upper bound for a ragged one.
int64_t ft_key_tile_count(const ft_tiling *tiling, const flasht_problem *problem);

// The SMs that a launch should leave to the kernel after it, which rounds dQ meanwhile.
int ft_sms_to_leave(const ft_launch *launch, const ft_tiling *tiling, const flasht_problem *problem, int sm_count);

ft_parts ft_choose_parts(const ft_record *record, const flasht_problem *problem, int sm_count);

#endif
