#include "runtime/parts.h"

#include <math.h>

#include "runtime/band.h"

// Work is counted in visits: one tile of keys with one block of rows of one query head.
static const double ITEM_COST = 3.9, SUMS_COST = 5.2, SHORTEST_FIRST_PART = 8;

// An SM rounds an element of dQ in the time of this many multiplications. The blocks of the last waves become whole too
// late for a few SMs to round.
static const double ROUNDING_COST = 300, LATE_WAVES = 3, MOST_LEFT = 0.12;

int64_t ft_key_tile_count(const ft_tiling *tiling, const flasht_problem *problem) {
  const int64_t per_head = ft_is_ragged(problem) ? problem->total_k / tiling->keys + problem->batch
                                                 : ft_divide_up(problem->kv_length, tiling->keys) * problem->batch;
  return ft_at_most(per_head, INT64_C(1) << 32) * problem->kv_heads;
}

// A sequence's tiles.
typedef struct {
  double period;  // the visits that their parts divide
  double longest, mean;
} lengths;

static lengths measure(const ft_tiling *tiling, const flasht_problem *problem, double rows, double keys) {
  const ft_band band = ft_band_of(problem);
  const int64_t group = problem->heads / problem->kv_heads;
  const bool slides = band.has_low && band.has_high;
  const double period = slides ? fmin(rows, (double)(band.high - band.low) + tiling->keys) : rows;
  const double longest = problem->chunk > 0 ? fmin(period, (double)problem->chunk) : period;
  double mean = longest;
  const bool is_below_the_diagonal =
      problem->origin.row != FLASHT_AUTO && problem->origin.row >= problem->origin.key + problem->kv_length;
  if (band.has_high && band.high <= ft_position_of(problem) && !is_below_the_diagonal) {
    const double side = fmin(rows, keys);
    const double beside = problem->causal == FLASHT_CAUSAL_TOP_LEFT ? (rows - side) * keys : (keys - side) * rows;
    mean = fmin(problem->chunk > 0 ? longest / 2 : longest,
                (side * side / 2 + beside) / fmax(keys, 1) + tiling->keys / 2.);
  }
  return (lengths){ceil(period / tiling->rows) * (double)group, ceil(longest / tiling->rows) * (double)group,
                   ceil(mean / tiling->rows) * (double)group};
}

// The first part is the longest, and twice the mean.
static int64_t parts_with_first(lengths tiles, double visits) {
  return (int64_t)fmin(ceil(2 * tiles.period / visits), FT_MOST_PARTS);
}

// Only the heads that the call ends with are split, and only if that saves more than it costs.
static ft_parts for_dense_batch(const ft_tiling *tiling, const flasht_problem *problem, double workers) {
  const lengths tiles = measure(tiling, problem, (double)problem->q_length, (double)problem->kv_length);
  const double count = (double)ft_key_tile_count(tiling, problem), share = count * tiles.mean / workers;
  double wanted = fmax(fmod(count, workers), workers / 2), idle = ceil(count / workers) * tiles.longest - share;
  if (tiles.mean < 0.9 * tiles.longest) {  // the longest go first, so short ones level the finish if there are enough
    const bool few = share < 1.2 * tiles.longest;
    wanted = few ? count : 0.9 * workers;
    idle = few ? tiles.longest - share : share < 3 * tiles.longest ? 0.08 * tiles.longest : 0;
  }
  const int64_t per_head = ft_divide_up(problem->kv_length, tiling->keys);
  const int64_t heads = (int64_t)ceil(fmin(wanted, count) / (double)per_head);
  const double waves = (double)(heads * per_head) / workers;
  const double first_parts = problem->deterministic ? 2 : 1.3;  // in an SM's share
  const int64_t parts = parts_with_first(tiles, fmax(waves * tiles.mean / first_parts, SHORTEST_FIRST_PART));
  const double cost = waves * (ITEM_COST * (double)parts * tiles.mean / tiles.period + SUMS_COST);
  if (tiles.longest <= SHORTEST_FIRST_PART || idle <= cost) return (ft_parts){.count = 1};
  return (ft_parts){.count = parts, .heads = heads, .tiles = heads * per_head};
}

// The lengths are on the device, so this takes one sequence of the stated length and the rest as equal.
static ft_parts for_ragged_batch(const ft_tiling *tiling, const flasht_problem *problem, double workers) {
  const double rows = (double)ft_at_most(problem->q_length, problem->total_q);
  const double keys = (double)ft_at_most(problem->kv_length, problem->total_k);
  const double others = fmax((double)problem->batch - 1, 1), other_keys = ((double)problem->total_k - keys) / others;
  const lengths tiles = measure(tiling, problem, rows, keys);
  const lengths rest = measure(tiling, problem, ((double)problem->total_q - rows) / others, other_keys);
  const double work = ceil(keys / tiling->keys) * (tiles.mean + ITEM_COST) +
                      others * ceil(other_keys / tiling->keys) * (rest.mean + ITEM_COST);
  const double share = work * (double)problem->kv_heads / workers, first = fmax(share / 3, SHORTEST_FIRST_PART);
  // Every tile needs sums, which is much memory unless heads are grouped.
  const double bearable = problem->heads > problem->kv_heads ? share / 2 : share;
  if (tiles.longest <= fmax(bearable, 2 * SHORTEST_FIRST_PART)) return (ft_parts){.count = 1};
  return (ft_parts){
      .count = parts_with_first(tiles, first), .visits = (int64_t)first, .tiles = ft_key_tile_count(tiling, problem)};
}

// Of the time that a launch and the rounding of dQ take together.
static double rounding_share(const ft_launch *launch, const ft_tiling *tiling, const flasht_problem *problem) {
  if (!launch->columns || ft_is_empty(problem, FT_Q) || ft_is_empty(problem, FT_K)) return 0;
  const double sequences = ft_is_ragged(problem) ? (double)problem->batch : 1;
  const double rows = (double)ft_extent_of(problem, FT_Q).rows / sequences;
  const double keys = (double)ft_extent_of(problem, FT_K).rows / sequences;
  const double group = (double)problem->heads / (double)problem->kv_heads;
  const double visits = ceil(keys / tiling->keys) * (measure(tiling, problem, rows, keys).mean + ITEM_COST / 2);
  const double rounding = ROUNDING_COST * rows * group * (double)problem->head_dim;
  return rounding / (rounding + visits * tiling->rows * tiling->keys * launch->columns);
}

int ft_sms_to_leave(const ft_launch *launch, const ft_tiling *tiling, const flasht_problem *problem, int sm_count) {
  const double share = rounding_share(launch, tiling, problem);
  if (share == 0) return 0;
  const double early = 1 - LATE_WAVES * sm_count / (double)ft_key_tile_count(tiling, problem);
  return (int)(fmax(fmin(early * share, MOST_LEFT), 0) * sm_count);
}

ft_parts ft_choose_parts(const ft_record *record, const flasht_problem *problem, int sm_count) {
  const ft_tiling *tiling = &record->tiling;
  if (!record->key_sums_bytes || record->parts == 1 || ft_is_empty(problem, FT_Q) || ft_is_empty(problem, FT_K))
    return (ft_parts){.count = 1};
  if (record->parts > 1)
    return (ft_parts){record->parts, problem->batch * problem->kv_heads, 1, ft_key_tile_count(tiling, problem)};
  for (int i = 1; i < record->launch_count; i++)
    if (record->launches[i - 1].grid != FT_GRID_PERSISTENT_ON_KEYS)
      sm_count -= ft_sms_to_leave(&record->launches[i], tiling, problem, sm_count);
  const double workers = (double)sm_count * tiling->resident;
  return (ft_is_ragged(problem) ? for_ragged_batch : for_dense_batch)(tiling, problem, workers);
}
