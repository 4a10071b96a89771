#include "runtime/splits.h"

#include <math.h>

#include "generator/hash.h"

enum { FEWEST_KEYS_IN_A_SPLIT = 128, MOST_WAVES = 8, FEWEST_SLOTS_TO_PLAN = 2049 };

int64_t ft_rows_per_token(const ft_tiling *tiling, const flasht_problem *problem) {
  return tiling->packed && problem->heads > 0 ? problem->heads / problem->kv_heads : 1;
}

int64_t ft_block_heads(const ft_tiling *tiling, const flasht_problem *problem) {
  return problem->heads / ft_rows_per_token(tiling, problem);
}

int64_t ft_block_count(const ft_tiling *tiling, const flasht_problem *problem, int64_t block_m) {
  const int64_t rows = ft_extent_of(problem, FT_OUT).rows * ft_rows_per_token(tiling, problem);
  const int64_t per_head =
      ft_is_ragged(problem) ? rows / block_m + problem->batch : ft_divide_up(rows, block_m) * problem->batch;
  return per_head * ft_block_heads(tiling, problem) * tiling->slices;
}

static int64_t most_keys_seen(const flasht_problem *problem) {
  int64_t keys = problem->kv_length;
  const int64_t right = problem->causal ? 0 : problem->window_right;
  if (problem->window_left >= 0 && right >= 0)
    keys = ft_at_most(keys, ft_at_most(problem->window_left, keys) + ft_at_most(right, keys) + problem->q_length);
  return problem->chunk > 0 ? ft_at_most(keys, problem->chunk + problem->q_length) : keys;
}

// The fewest splits that leave no wave of CTAs much short of full.
int64_t ft_choose_splits(const ft_tiling *tiling, const flasht_problem *problem, int sm_count) {
  if (!tiling->packed) return 1;
  if (problem->splits > 0) return problem->splits;
  flasht_problem counted = *problem;
  if (ft_is_ragged(problem) && problem->batch == 1) counted.cu_seqlens_q = NULL, counted.q_length = problem->total_q;
  const int64_t blocks = ft_block_count(tiling, &counted, tiling->rows), wave = (int64_t)sm_count * tiling->resident;
  if (blocks == 0 || 5 * blocks >= 4 * wave) return 1;
  const int64_t most = ft_at_most(most_keys_seen(problem) / FEWEST_KEYS_IN_A_SPLIT, FLASHT_MAX_SPLITS);
  int64_t best = 1;
  double best_fill = 0;
  for (int64_t splits = 1; splits <= most && blocks * splits <= MOST_WAVES * wave && best_fill < 0.95; splits++) {
    const double fill = (double)(blocks * splits) / (double)(ft_divide_up(blocks * splits, wave) * wave);
    if (fill > 1.02 * best_fill) best = splits, best_fill = fill;
  }
  return best;
}

double ft_most_split_rows(const ft_tiling *tiling, const flasht_problem *problem, int sm_count) {
  if (!tiling->packed) return 0;
  const ft_extent out = ft_extent_of(problem, FT_OUT);
  const double rows = (double)(out.batch * out.rows) * (double)out.heads;
  if (problem->splits > 0) return rows * problem->splits;
  const int64_t in_block = ft_at_most(out.rows * ft_rows_per_token(tiling, problem), tiling->rows);
  return fmin(rows * FLASHT_MAX_SPLITS, (double)(in_block * MOST_WAVES * sm_count * tiling->resident));
}

int64_t ft_most_tracks(const ft_record *record, int sm_count) {
  const int64_t at_once = ft_divide_up((int64_t)sm_count * record->tiling.resident, record->tiling.slices);
  return ft_at_most(at_once, record->most_tracks);
}

// A plan costs some microseconds. One sequence has no others to be levelled with, short ones have little to gain, and
// a dense batch without pages would need a launch for it alone.
bool ft_wants_plan(const flasht_problem *problem) {
  if (problem->splits > 0 || ft_is_empty(problem, FT_OUT)) return false;
  return problem->plan || (problem->batch > 1 && problem->kv_length >= FEWEST_SLOTS_TO_PLAN &&
                           (ft_is_ragged(problem) || problem->page_table));
}

uint64_t ft_plan_digest(const ft_tiling *tiling, const flasht_problem *problem, int64_t tracks) {
  const int64_t facts[] = {tracks,
                           tiling->rows,
                           problem->batch,
                           problem->heads,
                           problem->kv_heads,
                           ft_is_ragged(problem),
                           ft_extent_of(problem, FT_OUT).rows,
                           problem->kv_length,
                           problem->causal,
                           problem->window_left,
                           problem->window_right,
                           problem->chunk,
                           (int64_t)(uintptr_t)problem->page_table,
                           problem->page_table ? problem->page_table_stride : 0,
                           problem->page_size,
                           problem->cache_entries};
  return ft_hash(facts, sizeof facts, 0);
}
