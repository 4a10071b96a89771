// Makes up a workload's inputs.
#ifndef FLASHT_INPUTS_H
#define FLASHT_INPUTS_H

#include "check/workload.h"

uint64_t next_random(uint64_t *state);

void fill_inputs(workload *work, uint64_t seed);

#endif
