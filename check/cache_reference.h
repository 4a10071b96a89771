// What appending to a cache and rotary should do.
#ifndef FLASHT_CACHE_REFERENCE_H
#define FLASHT_CACHE_REFERENCE_H

#include "check/scores.h"

// The query's values as attention sees them: rotated, and rounded again.
void read_query(const query *at, double *values);

// The new keys and values must be in their slots, and nothing else in the cache may have changed.
bool check_append(const workload *work, ft_error *error);

#endif
