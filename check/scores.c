#include "check/scores.h"

#include <math.h>

static int64_t first_row(const flasht_problem *problem) {
  return problem->origin.row == FLASHT_AUTO ? 0 : problem->origin.row;
}

// Counted from the call's first key.
static int64_t place_of(const flasht_problem *problem, int64_t row) {
  if (problem->origin.row != FLASHT_AUTO) return problem->origin.row + row - problem->origin.key;
  return problem->causal == FLASHT_CAUSAL_TOP_LEFT ? row : row + problem->kv_length - problem->q_length;
}

static void narrow(key_range *range, double first, double end) {
  range->first = (int64_t)fmin(fmax((double)range->first, first), (double)range->end);
  range->end = (int64_t)fmax(fmin((double)range->end, end), (double)range->first);
}

key_range keys_seen(const flasht_problem *problem, int64_t row) {
  const double place = (double)place_of(problem, row), chunk = (double)problem->chunk;
  key_range range = {0, problem->kv_length};
  if (problem->causal != FLASHT_CAUSAL_NONE) narrow(&range, 0, place + 1);
  if (problem->window_left >= 0) narrow(&range, place - (double)problem->window_left, INFINITY);
  if (problem->window_right >= 0) narrow(&range, 0, place + (double)problem->window_right + 1);
  const double start = floor((place + (double)problem->origin.key) / chunk) * chunk - (double)problem->origin.key;
  if (chunk > 0) narrow(&range, start, start + chunk);
  return range;
}

static const void *cell_of(const query *at, ft_tensor_id id, int64_t row, int64_t key) {
  return workload_cell(at->work, id, at->sequence.number, at->head, row, key);
}

dual apply_mod(const ft_mod *mod, const flasht_mod *values, const flasht_problem *sequence, score_place at,
               double score) {
  const flasht_origin *origin = &sequence->origin;
  const int64_t place[FT_VARIABLE_COUNT] = {0,
                                            origin->batch + at.batch,
                                            origin->head + at.head,
                                            first_row(sequence) + at.row,
                                            origin->key + at.key,
                                            origin->key + place_of(sequence, at.row),
                                            sequence->q_length,
                                            sequence->kv_length};
  return evaluate_mod(mod, values, place, score);
}

static dual apply_to_query(const query *at, ft_mod_kind kind, int64_t key, double score) {
  const score_place place = {at->sequence.number, at->head, at->row, key};
  return apply_mod(at->work->mods[kind], &at->work->mod_values[kind], &at->sequence.problem, place, score);
}

dual modified_score(const query *at, int64_t key, double score) {
  return at->work->mods[FT_SCORE_MOD] ? apply_to_query(at, FT_SCORE_MOD, key, score) : (dual){score, 1};
}

bool is_hidden(const query *at, int64_t key) {
  const flasht_problem *problem = &at->work->problem;
  if (at->work->mods[FT_MASK_MOD] && apply_to_query(at, FT_MASK_MOD, key, 0).value == 0) return true;
  const int64_t cell =
      problem->draft_mask ? key - (at->sequence.problem.kv_length - at->sequence.problem.q_length) : key;
  if (problem->mask.data && cell >= 0 && !*(const uint8_t *)cell_of(at, FT_MASK, at->row, cell)) return true;
  return problem->block_mask.data && !*(const uint8_t *)cell_of(at, FT_BLOCK_MASK, at->row / problem->block_mask_rows,
                                                                key / problem->block_mask_keys);
}

double score_shift(const query *at, int64_t key) {
  const workload *work = at->work;
  const flasht_problem *problem = &work->problem;
  const double bias =
      problem->bias.data ? read_number(work, problem->bias_dtype, cell_of(at, FT_BIAS, at->row, key), 0) : 0;
  if (!work->alibi_slopes) return bias;
  const double slope = work->alibi_slopes[at->sequence.number * problem->alibi_batch_stride + at->head];
  return bias - slope * fabs((double)(place_of(&at->sequence.problem, at->row) - key));
}

void philox(uint32_t counter[4], uint32_t key_low, uint32_t key_high) {
  for (uint32_t round = 0; round < 10; round++) {
    const uint64_t even = UINT64_C(0xd2511f53) * counter[0], odd = UINT64_C(0xcd9e8d57) * counter[2];
    counter[0] = (uint32_t)(odd >> 32) ^ counter[1] ^ (key_low + round * 0x9e3779b9);
    counter[1] = (uint32_t)odd;
    counter[2] = (uint32_t)(even >> 32) ^ counter[3] ^ (key_high + round * 0xbb67ae85);
    counter[3] = (uint32_t)even;
  }
}

double dropout_factor(const query *at, int64_t key) {
  const workload *work = at->work;
  const flasht_problem *problem = &work->problem;
  if (problem->dropout == 0) return 1;
  const uint64_t seed = work->dropout_seed ? *work->dropout_seed : problem->dropout_seed;
  const uint64_t offset = problem->dropout_offset + (work->dropout_offset ? *work->dropout_offset : 0);
  const flasht_origin *origin = &problem->origin;
  const int64_t row = first_row(problem) + at->row, heads = origin->heads ? origin->heads : problem->heads;
  key += origin->key;
  uint32_t words[4] = {(uint32_t)(key / 16 * 4 + key % 8 / 2), (uint32_t)(row / 16 * 8 + row % 8),
                       (uint32_t)((origin->batch + at->sequence.number) * heads + origin->head + at->head),
                       ~(uint32_t)offset};
  philox(words, (uint32_t)seed, (uint32_t)((seed ^ offset) >> 32));
  const uint16_t bits = (uint16_t)(words[key / 8 % 2 * 2 + row / 8 % 2] >> key % 2 * 16);
  return bits < lround(problem->dropout * 0x10000) ? 0 : 1 / (1 - problem->dropout);
}
