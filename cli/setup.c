#include "cli/setup.h"

#include <inttypes.h>
#include <stdio.h>
#include <stdlib.h>

#include "check/mods.h"
#include "check/workload.h"
#include "cli/commands.h"

static int first_or(const int_list *list, int fallback) { return list->count ? list->values[0] : fallback; }

// Sequence b has (b + 1) / batch of the longest length. The offsets last until the program ends.
static bool make_ragged(flasht_problem *problem, ft_error *error) {
  static int32_t *offsets[2];
  const int64_t longest[] = {problem->q_length, problem->kv_length};
  for (int side = 0; side < 2; side++) {
    if (problem->batch * longest[side] > INT32_MAX)
      return FT_FAIL(error, FT_INVALID, "--batch x --seqlen is over 2^31");
    int32_t *ends = offsets[side] = calloc((size_t)problem->batch + 1, sizeof *ends);
    if (!ends) return FT_OUT_OF_MEMORY(error);
    for (int64_t i = 1; i <= problem->batch; i++) ends[i] = ends[i - 1] + (int32_t)(longest[side] * i / problem->batch);
  }
  problem->cu_seqlens_q = offsets[0];
  problem->cu_seqlens_k = offsets[1];
  problem->total_q = offsets[0][problem->batch];
  problem->total_k = offsets[1][problem->batch];
  return true;
}

// Each sequence fills as much of the cache as it would have keys without one.
static bool make_cache(const options *given, flasht_problem *problem, ft_error *error) {
  static int32_t *lengths;
  lengths = calloc((size_t)problem->batch + 1, sizeof *lengths);
  if (!lengths) return FT_OUT_OF_MEMORY(error);
  const int32_t *queries = problem->cu_seqlens_q, *keys = problem->cu_seqlens_k;
  for (int64_t i = 0; i < problem->batch; i++) {
    const int64_t length = keys ? keys[i + 1] - keys[i] : problem->kv_length;
    const int64_t added = queries ? queries[i + 1] - queries[i] : problem->q_length;
    lengths[i] = (int32_t)(length - (given->append ? ft_at_most(added, length) : 0));
  }
  problem->cache_seqlens = lengths;
  problem->cu_seqlens_k = given->append ? queries : NULL;
  problem->total_k = problem->total_q;
  problem->new_length = given->append ? problem->q_length : 0;
  problem->rotary_cos = problem->rotary_sin = given->rotary ? ANY_VALUES : NULL;
  if (given->page_size == 0) return true;
  problem->page_table = ANY_VALUES;
  problem->page_size = given->page_size;
  problem->cache_entries = problem->batch * ft_divide_up(problem->kv_length, given->page_size) + 1;
  return true;
}

// One matrix for the whole batch and every head.
static flasht_tensor shared_scores(bool wanted) {
  return (flasht_tensor){wanted ? ANY_VALUES : NULL, 0, FLASHT_AUTO, 0};
}

static flasht_tensor descales(bool by_block, int64_t rows, int64_t heads) {
  const int64_t blocks = by_block ? ft_divide_up(rows, FLASHT_DESCALE_ROWS) : 1;
  return (flasht_tensor){ANY_VALUES, blocks * heads, by_block ? heads : 0, 1};
}

static void choose_e4m3(const options *given, flasht_problem *problem) {
  const bool all = given->e4m3 || first_or(&given->dtypes, FT_BF16) == FT_E4M3;
  const int64_t kv_heads = problem->kv_heads == FLASHT_AUTO ? problem->heads : problem->kv_heads;
  problem->quantize = given->quantize;
  if (all) {
    problem->q_dtype = FLASHT_E4M3;
    problem->q_descale = descales(given->block_descales, problem->q_length, problem->heads);
  }
  if (all || given->e4m3_kv) {
    problem->kv_dtype = FLASHT_E4M3;
    problem->k_descale = problem->v_descale = descales(given->block_descales, problem->kv_length, kv_heads);
  }
}

static void choose_mods(const options *given, flasht_problem *problem) {
  problem->mask_mod.text = given->mods[FT_MASK_MOD], problem->score_mod.text = given->mods[FT_SCORE_MOD];
  for (ft_mod_kind kind = 0; kind < FT_MOD_KINDS; kind++) make_up_mod(problem, kind, ANY_VALUES);
  const ft_mod *mod = given->table_gradients ? ft_mod_of(problem, FT_SCORE_MOD) : NULL;
  for (int i = 0; mod && i < FT_MOD_TABLES; i++) problem->d_tables[i] = ft_is_float_table(mod, i) ? ANY_VALUES : NULL;
}

// All but a ragged batch and a cache, which take memory.
static flasht_problem plain_problem(const options *given) {
  flasht_problem asked;
  flasht_problem_init(&asked);
  asked.pass = first_or(&given->passes, FT_FORWARD);
  asked.deterministic = given->deterministic;
  asked.dtype = first_or(&given->dtypes, FT_BF16) == FT_FP16 ? FLASHT_FP16 : FLASHT_BF16;
  if (first_or(&given->masks, 0)) asked.causal = given->top_left ? FLASHT_CAUSAL_TOP_LEFT : FLASHT_CAUSAL_BOTTOM_RIGHT;
  asked.batch = given->batch;
  asked.heads = given->heads;
  asked.kv_heads = given->kv_heads;
  asked.q_length = given->q_length;
  asked.kv_length = given->kv_length == FLASHT_AUTO ? given->q_length : given->kv_length;
  asked.head_dim = first_or(&given->head_dims, 128);
  asked.value_dim = first_or(&given->value_dims, (int)asked.head_dim);
  asked.scale = given->scale;
  asked.window_left = given->window[0];
  asked.window_right = given->window[1];
  asked.chunk = given->chunk;
  asked.softcap = given->softcap;
  asked.alibi_slopes = given->alibi ? ANY_VALUES : NULL;
  asked.sinks = given->sinks ? ANY_VALUES : NULL;
  asked.mask = shared_scores(given->mask || given->draft_mask);
  asked.draft_mask = given->draft_mask;
  asked.invariant = given->invariant;
  asked.origin.batch = given->share;
  asked.latent = given->latent;
  asked.qv.data = given->qv ? ANY_VALUES : NULL;
  asked.block_mask = shared_scores(given->block_mask);
  asked.bias = shared_scores(given->bias);
  asked.bias_dtype = given->float_bias ? FLASHT_FP32 : 0;
  asked.d_bias = given->deterministic ? asked.d_bias : asked.bias;
  asked.d_bias.data = given->bias_gradient ? ANY_VALUES : NULL;
  asked.d_sinks = given->sinks && asked.pass == FT_BACKWARD ? ANY_VALUES : NULL;
  asked.dropout = given->dropout;
  asked.dropout_seed = (uint64_t)given->seed;
  asked.splits = (int32_t)given->splits;
  asked.schedule = given->overrides.text;
  choose_e4m3(given, &asked);
  choose_mods(given, &asked);
  return asked;
}

ft_key first_key(const options *given) {
  flasht_problem problem = plain_problem(given);
  problem.cu_seqlens_q = given->ragged ? ANY_VALUES : NULL;
  problem.cache_seqlens = given->cache ? ANY_VALUES : NULL;
  problem.page_table = given->page_size > 0 ? ANY_VALUES : NULL;
  ft_key key = ft_whole_key_of(&problem, first_or(&given->archs, 90));
  // A list of dtypes may hold e4m3 beside others, so it stays apart from these features.
  key.dtype = first_or(&given->dtypes, FT_BF16);
  key.features[FT_ALL_E4M3] = given->e4m3, key.features[FT_KV_E4M3] = given->e4m3_kv;
  key.features[FT_TABLE_GRADIENTS] = given->table_gradients;
  key.features[FT_BLOCK_DESCALES] = given->block_descales;
  key.shape = first_or(&given->shapes, FT_SHAPE_LONG);
  return key;
}

bool problem_from_options(const options *given, flasht_problem *problem, ft_error *error) {
  flasht_problem asked = plain_problem(given);
  if (asked.pass == FT_MERGE) return FT_FAIL(error, FT_INVALID, "--pass merge is for `flasht emit` and `flasht pack`");
  return (!given->ragged || make_ragged(&asked, error)) && (!given->cache || make_cache(given, &asked, error)) &&
         ft_resolve_problem(&asked, problem, error);
}

bool print_plan(const options *given, const flasht_problem *problem, ft_error *error) {
  options shaped = *given;
  ft_error no_gpu;
  const ft_device *device = given->archs.count ? NULL : ft_choose_device(FLASHT_AUTO, NULL, &no_gpu);
  if (device) shaped.archs = (int_list){{device->arch}, 1};
  shaped.shapes = (int_list){{ft_key_of(problem, 0).shape}, 1};
  return command_emit(&shaped, error);
}

const ft_device *open_matching_gpu(const options *given, ft_error *error) {
  const ft_device *device = open_gpu(FLASHT_AUTO, error);
  if (!device || !given->archs.count || given->archs.values[0] == device->arch) return device;
  ft_set_error(error, FT_UNSUPPORTED, "--arch is sm_%d, and the GPU is sm_%d", given->archs.values[0], device->arch);
  return NULL;
}

void print_problem(const flasht_problem *problem, const char *key, const char *schedule) {
  printf("problem   batch %" PRId64 ", heads %" PRId64 " (%" PRId64 " for K and V), length %" PRId64 " x %" PRId64 "\n",
         problem->batch, problem->heads, problem->kv_heads, problem->q_length, problem->kv_length);
  printf("kernel    %s\nschedule  %s\n", key, schedule);
}
