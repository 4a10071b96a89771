#include "runtime/work.h"

#include <math.h>

#include "runtime/mods.h"
#include "runtime/splits.h"

enum { STAMPED_BYTES = 16, REGION_ALIGNMENT = 256, TRANSPOSED_SQUARE = 128 };
enum { MOST_TILES_WITH_BITS = 255, MOST_BYTES_OF_BITS = 48 << 20, MOST_COUNTED_IN_THE_KERNEL = 16 };

static double key_items(const ft_tiling *tiling, const flasht_problem *problem, const ft_parts *parts) {
  return (double)ft_key_tile_count(tiling, problem) + (double)parts->tiles * (double)(parts->count - 1);
}

// Each sequence's are whole pairs.
static double summed_rows(const flasht_problem *problem) {
  const int64_t per_head = ft_is_ragged(problem) ? problem->total_q + problem->batch
                                                 : 2 * ft_divide_up(problem->q_length, 2) * problem->batch;
  return (double)per_head * (double)problem->heads;
}

static int64_t output_rows(const flasht_problem *problem) {
  const ft_extent out = ft_extent_of(problem, FT_OUT);
  return out.batch * out.rows * out.heads;
}

// Returns how many there are.
static double share_lists(const ft_tiling *tiling, const flasht_problem *problem, ft_work *work) {
  if (!ft_has_masks(problem)) return 0;
  const ft_mod *mod = ft_mod_of(problem, FT_MASK_MOD);
  const bool by_batch = (mod && mod->reads[FT_AT_BATCH]) || ft_is_ragged(problem) || ft_has_cache(problem) ||
                        problem->mask.batch_stride || problem->block_mask.batch_stride;
  const bool by_head = (mod && mod->reads[FT_AT_HEAD]) || problem->mask.head_stride || problem->block_mask.head_stride;
  work->list_batch = by_batch ? problem->batch : 1;
  work->list_heads = by_head ? ft_block_heads(tiling, problem) : 1;
  return (double)(work->list_batch * work->list_heads) *
         (double)ft_divide_up(ft_longest_allowed(problem, FT_Q) * ft_rows_per_token(tiling, problem), tiling->rows);
}

static double tiles_in_list(const ft_record *record, const flasht_problem *problem) {
  return (double)ft_divide_up(problem->kv_length, record->tiling.keys);
}

// A mask's saved bits take no more room than the output does.
static double room_for_bits(const ft_record *record, const flasht_problem *problem, double lists) {
  const double all = lists * fmin(tiles_in_list(record, problem), MOST_TILES_WITH_BITS) * record->bits_bytes;
  return fmin(fmin(all, MOST_BYTES_OF_BITS),
              (double)output_rows(problem) * (double)problem->value_dim * FT_ELEMENT_BYTES);
}

static double descale_count(const flasht_problem *problem, ft_tensor_id id) {
  return (double)ft_descales_per_head(problem, id) * (double)ft_extent_of(problem, id).heads;
}

static bool transposes_v(const ft_record *record, const flasht_problem *problem) {
  if (!record->transposed_v_rows || ft_is_empty(problem, FT_V) || ft_is_empty(problem, FT_OUT)) return false;
  const int64_t hidden = problem->causal ? ft_at_most(problem->q_length, problem->kv_length) / 2 : 0;
  return (problem->q_length - hidden) * (problem->heads / problem->kv_heads) >= record->transposed_v_rows;
}

ft_extent ft_transposed_v_extent(const flasht_problem *problem) {
  ft_extent extent = ft_extent_of(problem, FT_V);
  extent.rows = ft_divide_up(extent.rows, TRANSPOSED_SQUARE) * TRANSPOSED_SQUARE;
  extent.columns = ft_divide_up(extent.columns, TRANSPOSED_SQUARE) * TRANSPOSED_SQUARE;
  return extent;
}

size_t ft_plan_bytes(const ft_record *record, const flasht_problem *problem) {
  return record->plan_bytes + (size_t)record->plan_per_sequence * (size_t)problem->batch;
}

// Each track has two blocks' worth.
static double partial_rows(const ft_record *record, const flasht_problem *problem, const ft_work *work) {
  if (work->tracks > 0) return 2 * (double)work->tracks * record->tiling.rows;
  return work->splits > 1 ? (double)output_rows(problem) * (double)work->splits : 0;
}

// In doubles, which cannot wrap round.
static double lay_out_workspace(const ft_record *record, const flasht_problem *problem, int sm_count, double lists,
                                double partials, ft_work *work) {
  const double rows = (double)output_rows(problem);
  double sizes[FT_REGION_COUNT] = {
      [FT_ROTATED_Q] = problem->rotary_cos ? rows * (double)problem->head_dim * FT_ELEMENT_BYTES : 0,
      [FT_PARTIAL_OUT] = 4 * partials * (double)problem->value_dim,
      [FT_PARTIAL_LSE] = 8 * partials,
      [FT_TILE_LISTS] = 4 * lists * (2 + tiles_in_list(record, problem)) + room_for_bits(record, problem, lists),
      [FT_QUERY_SLOTS] = record->slot_bytes ? (double)ft_block_count(&record->tiling, problem, record->tiling.rows) *
                                                  record->slot_bytes
                                            : 0,
      [FT_QUERY_SUMS] = summed_rows(problem) * record->query_sums_bytes,
      [FT_KEY_SUMS] = (double)work->parts.tiles * record->key_sums_bytes,
      [FT_KEY_CENTERS] = problem->quantize ? (double)(problem->batch * problem->kv_heads) * (double)problem->head_dim *
                                                 FT_ELEMENT_BYTES
                                           : 0,
      [FT_SCORE_OFFSETS] = problem->quantize ? 4 * rows : 0,
  };
  for (ft_tensor_id id = FT_Q; problem->quantize && id <= FT_V; id++) {
    const ft_extent extent = ft_extent_of(problem, id);
    sizes[FT_QUANTIZED + id] = (double)(extent.batch * extent.rows) * (double)(extent.heads * extent.columns);
    sizes[FT_DESCALES + id] = 4 * descale_count(problem, id);
  }
  if (work->transposes_v) {
    const ft_extent extent = ft_transposed_v_extent(problem);
    sizes[FT_TRANSPOSED_V] = (double)(extent.batch * extent.rows) * (double)(extent.heads * extent.columns);
  }
  double end = (double)(record->workspace_bytes + record->workspace_per_sequence * problem->batch);
  const double blocks = (double)ft_block_count(&record->tiling, problem, record->tiling.rows) * (double)work->splits;
  if (record->workspace_if_queued && blocks <= sm_count) end = 0;
  if (work->tracks > 0 && !work->shares_plan) end = fmax(end, (double)ft_plan_bytes(record, problem));
  for (int region = 0; region < FT_REGION_COUNT; region++) {
    if (sizes[region] == 0) continue;
    end = ceil(fmax(end, STAMPED_BYTES) / REGION_ALIGNMENT) * REGION_ALIGNMENT;
    work->offsets[region] = (size_t)fmin(end, 0x1p60);
    end += sizes[region];
  }
  return end;
}

// A count that is too large for the kernel's counter passes through, to be refused.
static double persistent(double count, int sm_count) { return count > INT32_MAX ? count : fmin(count, sm_count); }

// Nothing may be written before its pages are checked, and the main kernel can count only a few sequences for itself.
static bool may_check_late(const ft_record *record, const flasht_problem *problem) {
  bool has_late_check = false;
  for (int i = 0; i < record->launch_count; i++) has_late_check |= record->launches[i].when == FT_WHEN_CHECKING_LATE;
  return has_late_check && ft_is_empty(problem, FT_NEW_K) && !problem->rotary_cos && !ft_is_empty(problem, FT_OUT) &&
         (!ft_is_ragged(problem) || problem->batch <= MOST_COUNTED_IN_THE_KERNEL);
}

static bool is_planner(const ft_launch *launch) {
  return launch->when == FT_WHEN_CHECKING || launch->when == FT_WHEN_PLANNING;
}

static double grid_size(const ft_launch *launch, const ft_tiling *tiling, const flasht_problem *problem, int sm_count,
                        double lists, const ft_work *work) {
  if (launch->when == FT_WHEN_APPENDING &&
      (problem->batch == 0 || (ft_is_empty(problem, FT_NEW_K) && !problem->rotary_cos)))
    return 0;
  if (launch->when == FT_WHEN_SPLITTING && work->splits == 1) return 0;
  if (launch->when == FT_WHEN_TRANSPOSING && !work->transposes_v) return 0;
  if (launch->when == (work->checks_late ? FT_WHEN_CHECKING : FT_WHEN_CHECKING_LATE)) return 0;
  if (is_planner(launch) && (work->shares_plan || (launch->when == FT_WHEN_PLANNING && work->tracks == 0))) return 0;
  const bool needs_rows = launch->when != FT_WHEN_APPENDING && launch->when != FT_WHEN_WRITING && !is_planner(launch);
  if (needs_rows && problem->pass != FLASHT_BACKWARD && ft_is_empty(problem, FT_OUT)) return 0;
  const double blocks = launch->block_m
                            ? (double)ft_block_count(tiling, problem, launch->block_m) * (double)work->splits +
                                  (double)(work->tracks * tiling->slices)
                            : 0;
  switch (launch->grid) {
    case FT_GRID_PERSISTENT: return persistent(blocks, sm_count);
    case FT_GRID_PERSISTENT_ON_KEYS:
      return persistent(key_items(tiling, problem, &work->parts),
                        sm_count - ft_sms_to_leave(launch, tiling, problem, sm_count));
    case FT_GRID_ONE_IF_QUEUED: return blocks > sm_count;
    case FT_GRID_PER_SM: return sm_count;
    case FT_GRID_PER_BLOCK: return blocks;
    case FT_GRID_PER_SLOT: return fmax((double)(ft_block_count(tiling, problem, tiling->rows) + work->parts.tiles), 1);
    case FT_GRID_PER_KEY_TILE: return key_items(tiling, problem, &work->parts);
    case FT_GRID_PER_DESCALE: return descale_count(problem, FT_Q) + 2 * descale_count(problem, FT_K);
    case FT_GRID_PER_KV_HEAD: return (double)(problem->batch * problem->kv_heads);
    case FT_GRID_PER_TRACK: return (double)work->tracks * ceil((double)tiling->rows / launch->block_m);
    case FT_GRID_PER_LIST: return lists;
    case FT_GRID_PER_ROWS: return ceil((double)output_rows(problem) / launch->block_m);
  }
  return 0;
}

static int usable_sms(const flasht_problem *problem, int sm_count) {
  return sm_count - (int)ft_at_most(problem->sm_margin, sm_count - 1);
}

bool ft_divide_work(const ft_record *record, const flasht_problem *problem, int sm_count, ft_work *work,
                    ft_error *error) {
  const ft_tiling *tiling = &record->tiling;
  sm_count = usable_sms(problem, sm_count);
  const int64_t tracks = ft_wants_plan(problem) ? ft_most_tracks(record, sm_count) : 0;
  *work = (ft_work){.splits = tracks > 0 ? 1 : ft_choose_splits(tiling, problem, sm_count),
                    .tracks = tracks,
                    .shares_plan = tracks > 0 && problem->plan,
                    .plan_digest = tracks > 0 ? ft_plan_digest(tiling, problem, tracks) : 0,
                    .parts = ft_choose_parts(record, problem, sm_count),
                    .transposes_v = transposes_v(record, problem),
                    .checks_late = tracks == 0 && may_check_late(record, problem)};
  const double lists = share_lists(tiling, problem, work),
               bytes = lay_out_workspace(record, problem, sm_count, lists, partial_rows(record, problem, work), work);
  work->tiles_with_bits = (int64_t)(room_for_bits(record, problem, lists) / fmax(lists * record->bits_bytes, 1));
  const int64_t rows = ft_extent_of(problem, FT_OUT).rows,
                longest = rows > problem->q_length ? rows : problem->q_length;
  bool fits = bytes < 0x1p50 && longest * ft_rows_per_token(tiling, problem) <= FT_MAX_SIZE;
  for (int i = 0; fits && i < record->launch_count; i++) {
    const double ctas = grid_size(&record->launches[i], tiling, problem, sm_count, lists, work);
    fits = ctas <= INT32_MAX;
    work->grids[i] = fits ? (unsigned)ctas : 0;
  }
  work->workspace_bytes = fits ? (size_t)bytes : 0;
  return fits || FT_FAIL(error, FT_UNSUPPORTED, "the problem makes over 2^31 blocks or 10^9 rows: split the batch");
}

void ft_launch_only_the_planner(const ft_record *record, int sm_count, ft_work *work) {
  for (int i = 0; i < record->launch_count; i++)
    work->grids[i] = work->shares_plan && is_planner(&record->launches[i]) ? (unsigned)sm_count : 0;
}

size_t ft_workspace_bound(const ft_record *record, const flasht_problem *problem, int sm_count) {
  ft_work work = {
      .splits = 1, .tracks = ft_most_tracks(record, sm_count), .transposes_v = record->transposed_v_rows > 0};
  const double lists = share_lists(&record->tiling, problem, &work);
  const double partials =
      fmax(partial_rows(record, problem, &work), ft_most_split_rows(&record->tiling, problem, sm_count));
  return (size_t)fmin(lay_out_workspace(record, problem, 0, lists, partials, &work), 0x1p60);
}
