// What docs/semantics.md says of a single score, for the references.
#ifndef FLASHT_SCORES_H
#define FLASHT_SCORES_H

#include "check/mods.h"
#include "check/workload.h"

typedef struct {
  int64_t first, end;
} key_range;

// Under the causal mask, window and chunk.
key_range keys_seen(const flasht_problem *problem, int64_t row);

// One row of one head, counted within its sequence.
typedef struct {
  const workload *work;
  sequence_view sequence;
  int64_t head, row;
} query;

typedef struct {
  int64_t batch, head, row, key;
} score_place;

// Takes one sequence as a dense problem, and the mod's values in host memory.
dual apply_mod(const ft_mod *mod, const flasht_mod *values, const flasht_problem *sequence, score_place at,
               double score);

// By the score_mod, if there is one.
dual modified_score(const query *at, int64_t key, double score);

// By an explicit mask, or the mask_mod.
bool is_hidden(const query *at, int64_t key);

// ALiBi and the bias together.
double score_shift(const query *at, int64_t key);

// What dropout multiplies a weight by.
double dropout_factor(const query *at, int64_t key);

void philox(uint32_t counter[4], uint32_t key_low, uint32_t key_high);

#endif
