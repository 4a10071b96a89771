// How a forward call shares out its keys: in equal splits that the host chooses, or by a plan that the device makes.
#ifndef FLASHT_SPLITS_H
#define FLASHT_SPLITS_H

#include "runtime/record.h"

int64_t ft_rows_per_token(const ft_tiling *tiling, const flasht_problem *problem);
int64_t ft_block_heads(const ft_tiling *tiling, const flasht_problem *problem);

// Before splitting. Exact for a dense batch, and an upper bound for a ragged one.
int64_t ft_block_count(const ft_tiling *tiling, const flasht_problem *problem, int64_t block_m);

int64_t ft_choose_splits(const ft_tiling *tiling, const flasht_problem *problem, int sm_count);

// A bound on rows times splits, for any problem that is no larger.
double ft_most_split_rows(const ft_tiling *tiling, const flasht_problem *problem, int sm_count);

bool ft_wants_plan(const flasht_problem *problem);
int64_t ft_most_tracks(const ft_record *record, int sm_count);

// A plan holds this, and serves only the calls that have the same.
uint64_t ft_plan_digest(const ft_tiling *tiling, const flasht_problem *problem, int64_t tracks);

#endif
