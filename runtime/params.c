#include "runtime/params.h"

#include <float.h>
#include <math.h>
#include <stdatomic.h>
#include <string.h>

#include "generator/hash.h"
#include "runtime/band.h"
#include "runtime/mods.h"

static ft_tensor_view in_bytes(const flasht_tensor *tensor, int64_t bytes) {
  return (ft_tensor_view){(uintptr_t)tensor->data, bytes * tensor->batch_stride, bytes * tensor->row_stride,
                          bytes * tensor->head_stride};
}

static ft_tensor_view view_of(const flasht_problem *problem, ft_tensor_id id) {
  return in_bytes(ft_tensor_of(problem, id), ft_element_bytes(problem, id));
}

// Of a copy in the workspace.
static ft_tensor_view dense_view(const flasht_problem *problem, ft_tensor_id id, uint64_t address, int64_t bytes) {
  const ft_extent extent = ft_extent_of(problem, id);
  const int64_t head = bytes * extent.columns, row = head * extent.heads;
  return (ft_tensor_view){address, row * extent.rows, row, head};
}

// A diagonal that lies past every key is pulled in, to fit an int.
static int32_t within_the_keys(const flasht_problem *problem, int64_t diagonal) {
  return (int32_t)(diagonal < -problem->q_length ? -problem->q_length : ft_at_most(diagonal, problem->kv_length));
}

static void set_origin(const flasht_problem *problem, ft_params *params) {
  const flasht_origin *origin = &problem->origin;
  params->origin_row = origin->row == FLASHT_AUTO ? 0 : (int32_t)origin->row;
  params->origin_key = (int32_t)origin->key;
  params->origin_batch = (int32_t)origin->batch;
  params->origin_head = (int32_t)origin->head;
  params->origin_heads = (int32_t)(origin->heads ? origin->heads : problem->heads);
}

static void set_mask(const flasht_problem *problem, ft_params *params) {
  const ft_band band = ft_band_of(problem);
  const int64_t right = problem->causal || problem->window_right < 0 ? 0 : problem->window_right;
  const int64_t left = problem->window_left < 0 ? 0 : problem->window_left;
  params->position = (int32_t)ft_position_of(problem);
  params->diagonal = within_the_keys(problem, band.high);
  params->lower_diagonal = within_the_keys(problem, band.low);
  params->bottom_right = problem->causal != FLASHT_CAUSAL_TOP_LEFT;
  params->window_left = (int32_t)ft_at_most(left, INT32_MAX);
  params->window_right = (int32_t)ft_at_most(right, INT32_MAX);
  params->chunk = (int32_t)problem->chunk;
}

// Each modifier applies the scale that reaches it, and hands another on.
static void set_scales(const flasht_problem *problem, ft_params *params) {
  double scale = problem->scale;
  if (problem->softcap > 0) {
    params->softcap_gain = (float)fmax(fmin(scale / problem->softcap, FLT_MAX), -FLT_MAX);
    scale = problem->softcap;
  }
  if (problem->alibi_slopes || problem->bias.data || problem->score_mod.text) {
    params->bias_gain = (float)scale;
    scale = problem->alibi_slopes || problem->bias.data ? 1 : ft_last_factor(problem);
  }
  params->scale = (float)scale;
  // Kernels multiply masked scores (minus infinity) by this, so it must not be 0.
  params->scale_log2 = isnan(scale) ? NAN : (float)fmin(fmax(fabs(scale) * M_LOG2E, FLT_TRUE_MIN), FLT_MAX);
}

static void set_explicit_masks(const flasht_problem *problem, const ft_work *work, ft_params *params) {
  params->bias = view_of(problem, FT_BIAS);
  params->mask = view_of(problem, FT_MASK);
  params->block_mask = view_of(problem, FT_BLOCK_MASK);
  params->block_mask_rows = (int32_t)problem->block_mask_rows;
  params->block_mask_keys = (int32_t)problem->block_mask_keys;
  params->tile_lists = params->workspace + work->offsets[FT_TILE_LISTS];
  params->list_batch = (int32_t)work->list_batch;
  params->list_heads = (int32_t)work->list_heads;
  params->tiles_with_bits = (int32_t)work->tiles_with_bits;
}

static void set_mods(const flasht_problem *problem, ft_params *params) {
  _Static_assert(sizeof(ft_mod_values) == sizeof(flasht_mod) - offsetof(flasht_mod, tables), "they are laid out alike");
  memcpy(&params->mask_mod, (const char *)&problem->mask_mod + offsetof(flasht_mod, tables), sizeof(ft_mod_values));
  memcpy(&params->score_mod, (const char *)&problem->score_mod + offsetof(flasht_mod, tables), sizeof(ft_mod_values));
  for (int i = 0; i < FLASHT_MOD_TABLES; i++) params->d_tables.at[i] = (uintptr_t)problem->d_tables[i];
}

static void set_dropout(const flasht_problem *problem, ft_params *params) {
  params->dropout_threshold = (int32_t)lround(problem->dropout * 0x10000);
  params->dropout_gain = problem->dropout < 1 ? (float)(1 / (1 - problem->dropout)) : 0;
  params->dropout_seed = problem->dropout_seed;
  params->dropout_offset = problem->dropout_offset;
  params->dropout_seed_address = (uintptr_t)problem->dropout_seed_pointer;
  params->dropout_offset_address = (uintptr_t)problem->dropout_offset_pointer;
}

static void set_cache(const flasht_problem *problem, ft_params *params) {
  params->kv_length = (int32_t)problem->kv_length;
  params->cache_lengths = (uintptr_t)problem->cache_seqlens;
  params->cache_rows = (uintptr_t)problem->cache_batch_idx;
  params->cache_leftpad = (uintptr_t)problem->cache_leftpad;
  params->page_table = (uintptr_t)problem->page_table;
  params->page_table_stride = problem->page_table_stride;
  params->page_size = (int32_t)problem->page_size;
  params->cache_entries = (int32_t)problem->cache_entries;
  params->new_length = (int32_t)ft_extent_of(problem, FT_NEW_K).rows;
  params->new_k = view_of(problem, FT_NEW_K);
  params->new_v = view_of(problem, FT_NEW_V);
  params->qv = view_of(problem, FT_QV);
}

// Attention then reads a rotated copy of q from the workspace.
static void set_rotary(const flasht_problem *problem, const ft_work *work, ft_params *params) {
  params->unrotated_q = params->q;
  params->q = dense_view(problem, FT_Q, params->workspace + work->offsets[FT_ROTATED_Q], FT_ELEMENT_BYTES);
  params->rotary_cos = (uintptr_t)problem->rotary_cos;
  params->rotary_sin = (uintptr_t)problem->rotary_sin;
  params->rotary_lengths = (uintptr_t)(problem->rotary_seqlens ? problem->rotary_seqlens : problem->cache_seqlens);
  params->rotary_dim = (int32_t)problem->rotary_dim;
  params->rotary_length = (int32_t)problem->rotary_length;
  params->rotary_interleaved = problem->rotary_interleaved != 0;
  params->rotary_is_float = problem->rotary_dtype == FLASHT_FP32;
}

// After a quantizer, attention reads q, k, v and their descales from the workspace.
static void set_e4m3(const flasht_problem *problem, const ft_work *work, ft_params *params) {
  ft_tensor_view *const descales[] = {&params->q_descale, &params->k_descale, &params->v_descale};
  ft_tensor_view *const sources[] = {&params->unquantized_q, &params->unquantized_k, &params->unquantized_v};
  ft_tensor_view *const inputs[] = {&params->q, &params->k, &params->v};
  params->key_centers = params->workspace + work->offsets[FT_KEY_CENTERS];
  params->score_offsets = params->workspace + work->offsets[FT_SCORE_OFFSETS];
  for (ft_tensor_id id = FT_Q; id <= FT_V; id++) {
    if (ft_descales_of(problem, id)->data) *descales[id] = in_bytes(ft_descales_of(problem, id), sizeof(float));
    if (!problem->quantize) continue;
    const ft_extent extent = ft_extent_of(problem, id);
    const int64_t blocks = ft_is_ragged(problem) ? 1 : ft_divide_up(extent.rows, FLASHT_DESCALE_ROWS);
    *descales[id] = (ft_tensor_view){params->workspace + work->offsets[FT_DESCALES + id], 4 * blocks * extent.heads,
                                     4 * extent.heads, 4};
    *sources[id] = *inputs[id];
    *inputs[id] = dense_view(problem, id, params->workspace + work->offsets[FT_QUANTIZED + id], 1);
  }
}

static void set_gradients(const flasht_problem *problem, const ft_work *work, ft_params *params) {
  params->d_out = view_of(problem, FT_D_OUT);
  params->d_q = view_of(problem, FT_D_Q);
  params->d_k = view_of(problem, FT_D_K);
  params->d_v = view_of(problem, FT_D_V);
  params->d_bias = view_of(problem, FT_D_BIAS);
  params->d_lse = (uintptr_t)problem->d_lse;
  params->d_sinks = (uintptr_t)problem->d_sinks;
  params->query_slots = params->workspace + work->offsets[FT_QUERY_SLOTS];
  params->query_sums = params->workspace + work->offsets[FT_QUERY_SUMS];
  params->key_sums = params->workspace + work->offsets[FT_KEY_SUMS];
  params->splits = (int32_t)work->parts.count;
  params->split_heads = (int32_t)work->parts.heads;
  params->part_visits = work->parts.visits ? (int32_t)work->parts.visits : INT32_MAX;
  params->gradient_scale = (float)problem->scale;
}

// Odd, and unlike its neighbours in both halves.
static uint64_t next_call_number(void) {
  static _Atomic uint64_t calls;
  const uint64_t count = ++calls;
  return ft_hash(&count, sizeof count, 0) | 1;
}

void ft_fill_params(const flasht_problem *problem, const ft_work *work, void *workspace, ft_params *params) {
  *params = (ft_params){.q = view_of(problem, FT_Q),
                        .k = view_of(problem, FT_K),
                        .v = view_of(problem, FT_V),
                        .out = view_of(problem, FT_OUT),
                        .lse = (uintptr_t)problem->lse,
                        .running_out = view_of(problem, FT_RUNNING_OUT),
                        .running_lse = (uintptr_t)problem->running_lse,
                        .out_residual = (uintptr_t)problem->out_residual,
                        .workspace = (uintptr_t)workspace,
                        .plan = (uintptr_t)(work->shares_plan ? problem->plan : workspace),
                        .plan_digest = work->plan_digest,
                        .tracks = (int32_t)work->tracks,
                        .checks_late = work->checks_late,
                        .call = work->workspace_bytes ? next_call_number() : 0,
                        .batch = (int32_t)problem->batch,
                        .heads = (int32_t)problem->heads,
                        .kv_heads = (int32_t)problem->kv_heads,
                        .q_length = (int32_t)ft_extent_of(problem, FT_OUT).rows,
                        .kv_length = (int32_t)ft_extent_of(problem, FT_K).rows,
                        .alibi_slopes = (uintptr_t)problem->alibi_slopes,
                        .alibi_batch_stride = problem->alibi_batch_stride,
                        .sinks = (uintptr_t)problem->sinks,
                        .q_offsets = (uintptr_t)problem->cu_seqlens_q,
                        .kv_offsets = (uintptr_t)problem->cu_seqlens_k,
                        .q_used = (uintptr_t)problem->seqused_q,
                        .kv_used = (uintptr_t)problem->seqused_k,
                        .group_size = problem->kv_heads > 0 ? (int32_t)(problem->heads / problem->kv_heads) : 0,
                        .longest_q = (int32_t)ft_longest_allowed(problem, FT_Q),
                        .longest_kv = (int32_t)ft_longest_allowed(problem, FT_K),
                        .splits = (int32_t)work->splits,
                        .partial_out = (uintptr_t)workspace + work->offsets[FT_PARTIAL_OUT],
                        .partial_lse = (uintptr_t)workspace + work->offsets[FT_PARTIAL_LSE]};
  set_mask(problem, params);
  set_origin(problem, params);
  set_scales(problem, params);
  if (ft_has_masks(problem) || problem->mask.data || problem->bias.data) set_explicit_masks(problem, work, params);
  if (problem->mask_mod.text || problem->score_mod.text) set_mods(problem, params);
  if (problem->pass == FLASHT_BACKWARD) set_gradients(problem, work, params);
  if (problem->dropout > 0) set_dropout(problem, params);
  if (ft_has_cache(problem)) set_cache(problem, params);
  if (problem->rotary_cos) set_rotary(problem, work, params);
  if (problem->kv_dtype == FLASHT_E4M3 || problem->quantize) set_e4m3(problem, work, params);
  if (work->transposes_v) params->transposed_v = params->workspace + work->offsets[FT_TRANSPOSED_V];
}
