#include "runtime/problem.h"

#include <float.h>
#include <inttypes.h>
#include <math.h>
#include <string.h>

#include "runtime/band.h"
#include "runtime/mods.h"

enum {
  DECODE_ROWS = 64,
  SHORT_KEYS = 4096,
  FEW_BLOCKS = 32,
  MANY_KEYS = 8192,
  MIXED_ROWS = 512,
  MIXED_BLOCKS = 200,
  LARGEST_STRUCT = 1 << 16,
  USUAL_MASK_BLOCK = 128,
};
static const size_t FIRST_STRUCT_BYTES = offsetof(flasht_problem, schedule) + sizeof(const char *);

_Static_assert((int)FT_MERGE == (int)FLASHT_MERGE, "ft_pass follows flasht_pass");

void flasht_problem_init_sized(flasht_problem *problem, size_t size) {
  const flasht_tensor dense = {NULL, FLASHT_AUTO, FLASHT_AUTO, FLASHT_AUTO};
  const flasht_problem defaults = {.size = size,
                                   .kv_heads = FLASHT_AUTO,
                                   .kv_length = FLASHT_AUTO,
                                   .value_dim = FLASHT_AUTO,
                                   .scale = FLASHT_AUTO_SCALE,
                                   .q = dense,
                                   .k = dense,
                                   .v = dense,
                                   .out = dense,
                                   .device = FLASHT_AUTO,
                                   .window_left = -1,
                                   .window_right = -1,
                                   .total_q = FLASHT_AUTO,
                                   .total_k = FLASHT_AUTO,
                                   .mask = dense,
                                   .block_mask = dense,
                                   .bias = dense,
                                   .block_mask_rows = USUAL_MASK_BLOCK,
                                   .block_mask_keys = USUAL_MASK_BLOCK,
                                   .page_table_stride = FLASHT_AUTO,
                                   .cache_entries = FLASHT_AUTO,
                                   .new_k = dense,
                                   .new_v = dense,
                                   .qv = dense,
                                   .running_out = dense,
                                   .origin = {.row = FLASHT_AUTO},
                                   .d_out = dense,
                                   .d_q = dense,
                                   .d_k = dense,
                                   .d_v = dense,
                                   .d_bias = dense,
                                   .rotary_dim = FLASHT_AUTO,
                                   .rotary_length = FLASHT_AUTO};
  if (!problem) return;
  memset(problem, 0, size);
  memcpy(problem, &defaults, size < sizeof defaults ? size : sizeof defaults);
}

static bool copy_any_release(const flasht_problem *given, flasht_problem *problem, ft_error *error) {
  if (!given) return FT_FAIL(error, FT_INVALID, "the problem is NULL");
  if (given->size < FIRST_STRUCT_BYTES || given->size > LARGEST_STRUCT)
    return FT_FAIL(error, FT_INVALID, "problem.size is %zu: start with flasht_problem_init", given->size);
  for (size_t i = sizeof *problem; i < given->size; i++)
    if (((const char *)given)[i] != 0)
      return FT_FAIL(error, FT_UNSUPPORTED, "the problem sets a field that FlashT %s does not have: upgrade libflasht",
                     FLASHT_VERSION);
  flasht_problem_init(problem);
  memcpy(problem, given, given->size < sizeof *problem ? given->size : sizeof *problem);
  problem->size = sizeof *problem;
  return true;
}

static void default_to(int64_t *field, int64_t value) {
  if (*field == FLASHT_AUTO) *field = value;
}

static bool check_range(const char *name, int64_t value, int64_t least, int64_t most, ft_error *error) {
  return (value >= least && value <= most) ||
         FT_FAIL(error, FT_INVALID, "%s is %" PRId64 ": it must be from %" PRId64 " to %" PRId64, name, value, least,
                 most);
}

static bool check_size(const char *name, int64_t size, ft_error *error) {
  return check_range(name, size, 0, FT_MAX_SIZE, error);
}

static bool check_total(const char *name, const int32_t *offsets, int64_t total, ft_error *error) {
  if (offsets && total == FLASHT_AUTO)
    return FT_FAIL(error, FT_INVALID, "a ragged batch needs %s, the rows of its tensors", name);
  return !offsets || check_size(name, total, error);
}

static bool check_raggedness(const flasht_problem *problem, ft_error *error) {
  if (!ft_has_cache(problem) && !problem->cu_seqlens_q != !problem->cu_seqlens_k)
    return FT_FAIL(error, FT_INVALID, "a ragged batch needs both cu_seqlens_q and cu_seqlens_k");
  if (!ft_is_ragged(problem) && problem->seqused_q)
    return FT_FAIL(error, FT_UNSUPPORTED, "seqused_q needs a ragged batch: set cu_seqlens_q too");
  if (problem->seqused_k && !ft_has_ragged_rows(problem, FT_K))
    return FT_FAIL(error, FT_UNSUPPORTED,
                   "seqused_k needs a ragged batch with no cache: for dense keys, use cache_seqlens instead");
  return check_total("total_q", problem->cu_seqlens_q, problem->total_q, error) &&
         check_total("total_k", problem->cu_seqlens_k, problem->total_k, error);
}

static bool resolve_sizes(flasht_problem *problem, ft_error *error) {
  default_to(&problem->kv_heads, problem->heads);
  if (problem->kv_length == FLASHT_AUTO && ft_has_cache(problem))
    return FT_FAIL(error, FT_INVALID, "a cache needs kv_length, the slots that each sequence has in it");
  default_to(&problem->kv_length, problem->q_length);
  default_to(&problem->value_dim, problem->head_dim);
  if (!check_size("batch", problem->batch, error) || !check_size("heads", problem->heads, error) ||
      !check_size("kv_heads", problem->kv_heads, error) || !check_size("q_length", problem->q_length, error) ||
      !check_size("kv_length", problem->kv_length, error) || !check_size("head_dim", problem->head_dim, error) ||
      !check_size("value_dim", problem->value_dim, error))
    return false;
  const ft_key key = ft_key_of(problem, 0);
  if (!ft_check_key(&key, error)) return false;
  if (problem->heads > 0 && (problem->kv_heads == 0 || problem->heads % problem->kv_heads != 0))
    return FT_FAIL(error, FT_INVALID, "heads (%" PRId64 ") must be a multiple of kv_heads (%" PRId64 ")",
                   problem->heads, problem->kv_heads);
  enum { SMALLEST_BLOCK = 16 };
  const int64_t blocks = ft_is_ragged(problem) ? problem->total_q / SMALLEST_BLOCK + problem->batch
                                               : ft_divide_up(problem->q_length, SMALLEST_BLOCK) * problem->batch;
  if (problem->heads > 0 && blocks > INT32_MAX / problem->heads)
    return FT_FAIL(error, FT_UNSUPPORTED, "batch x heads x q_length / %d is over 2^31: split the batch",
                   SMALLEST_BLOCK);
  return check_range("splits", problem->splits, 0, FLASHT_MAX_SPLITS, error) &&
         check_size("sm_margin", problem->sm_margin, error);
}

static bool resolve_options(flasht_problem *problem, ft_error *error) {
  if (problem->dtype == FLASHT_E4M3) problem->q_dtype = problem->kv_dtype = FLASHT_E4M3, problem->dtype = FLASHT_BF16;
  if (problem->dtype != FLASHT_FP16 && problem->dtype != FLASHT_BF16)
    return FT_FAIL(error, FT_UNSUPPORTED, "dtype is %d: set it to FLASHT_FP16, FLASHT_BF16 or FLASHT_E4M3",
                   problem->dtype);
  if (problem->causal < FLASHT_CAUSAL_NONE || problem->causal > FLASHT_CAUSAL_TOP_LEFT)
    return FT_FAIL(error, FT_INVALID, "causal is %d: set it to one of FLASHT_CAUSAL_*", problem->causal);
  if (problem->device < 0 && problem->device != FLASHT_AUTO)
    return FT_FAIL(error, FT_INVALID, "device is %" PRId64 ": set it to a GPU's number or FLASHT_AUTO",
                   problem->device);
  if (problem->scale == FLASHT_AUTO_SCALE) problem->scale = 1 / sqrt((double)problem->head_dim);
  return fabs(problem->scale) <= FLT_MAX ||
         FT_FAIL(error, FT_INVALID, "scale is %g: it must be finite as a float", problem->scale);
}

static bool check_wide_dtype(const char *name, int64_t dtype, const flasht_problem *problem, ft_error *error) {
  return dtype == 0 || dtype == problem->dtype || dtype == FLASHT_FP32 ||
         FT_FAIL(error, FT_UNSUPPORTED, "%s is %" PRId64 ": it must be the problem's dtype or FLASHT_FP32", name,
                 dtype);
}

static bool check_modifiers(const flasht_problem *problem, ft_error *error) {
  if (!(problem->softcap >= 0 && problem->softcap <= FLT_MAX))
    return FT_FAIL(error, FT_INVALID, "softcap is %g: it must be positive and finite as a float, or 0 for none",
                   problem->softcap);
  if (!(problem->dropout >= 0 && problem->dropout <= 1))
    return FT_FAIL(error, FT_INVALID, "dropout is %g: it must be from 0 to 1", problem->dropout);
  return check_size("chunk", problem->chunk, error) &&
         check_size("alibi_batch_stride", problem->alibi_batch_stride, error) &&
         check_range("block_mask_rows", problem->block_mask_rows, 1, FT_MAX_SIZE, error) &&
         check_range("block_mask_keys", problem->block_mask_keys, 1, FT_MAX_SIZE, error) &&
         check_wide_dtype("bias_dtype", problem->bias_dtype, problem, error);
}

static bool resolve_pages(flasht_problem *problem, ft_error *error) {
  if (!problem->page_table)
    return problem->page_size == 0 || FT_FAIL(error, FT_INVALID, "page_size is set, and there is no page_table");
  if (problem->cache_batch_idx)
    return FT_FAIL(error, FT_INVALID, "cache_batch_idx does not go with pages: pick the page table's rows instead");
  if (problem->cache_entries == FLASHT_AUTO)
    return FT_FAIL(error, FT_INVALID, "a paged cache needs cache_entries, the number of its pages");
  if (!check_range("page_size", problem->page_size, 1, FT_MAX_SIZE, error) ||
      !check_range("cache_entries", problem->cache_entries, 1, FT_MAX_SIZE, error))
    return false;
  default_to(&problem->page_table_stride, ft_divide_up(problem->kv_length, problem->page_size));
  return check_size("page_table_stride", problem->page_table_stride, error);
}

static bool resolve_rotary(flasht_problem *problem, bool appends, ft_error *error) {
  if (!problem->rotary_cos && !problem->rotary_sin) return true;
  if (!problem->rotary_cos || !problem->rotary_sin)
    return FT_FAIL(error, FT_INVALID, "rotary needs both rotary_cos and rotary_sin");
  if (!appends) return FT_FAIL(error, FT_INVALID, "rotary turns new keys as they enter a cache, and there are none");
  default_to(&problem->rotary_dim, problem->head_dim);
  default_to(&problem->rotary_length, problem->kv_length);
  if (problem->rotary_dim % 2 != 0)
    return FT_FAIL(error, FT_INVALID, "rotary_dim is %" PRId64 ": it must be even", problem->rotary_dim);
  if (!problem->rotary_seqlens && problem->rotary_length < problem->kv_length)
    return FT_FAIL(error, FT_INVALID,
                   "the rotary tables have %" PRId64 " positions, and a sequence has %" PRId64
                   " slots in the cache: lengthen the tables",
                   problem->rotary_length, problem->kv_length);
  return check_range("rotary_dim", problem->rotary_dim, 2, problem->head_dim, error) &&
         check_range("rotary_length", problem->rotary_length, 1, FT_MAX_SIZE, error) &&
         check_wide_dtype("rotary_dtype", problem->rotary_dtype, problem, error);
}

static bool resolve_cache(flasht_problem *problem, ft_error *error) {
  if (!resolve_pages(problem, error) || !check_size("new_length", problem->new_length, error)) return false;
  const bool appends = problem->new_length > 0 || ft_has_ragged_rows(problem, FT_NEW_K);
  if (!appends && (problem->new_k.data || problem->new_v.data))
    return FT_FAIL(error, FT_INVALID, "new_k and new_v need a cache, and new_length or cu_seqlens_k");
  if (appends && !problem->cache_seqlens)
    return FT_FAIL(error, FT_INVALID, "new keys need cache_seqlens, which says where they go");
  if (problem->new_length > problem->kv_length && !ft_has_ragged_rows(problem, FT_NEW_K))
    return FT_FAIL(error, FT_INVALID,
                   "%" PRId64 " new keys cannot fit the %" PRId64 " slots that a sequence has in the cache",
                   problem->new_length, problem->kv_length);
  if (problem->plan && !ft_has_cache(problem)) return FT_FAIL(error, FT_INVALID, "a plan needs a cache");
  default_to(&problem->cache_entries, problem->batch);
  if (!check_size("cache_entries", problem->cache_entries, error)) return false;
  if (!problem->page_table && !problem->cache_batch_idx && problem->cache_entries < problem->batch)
    return FT_FAIL(error, FT_INVALID,
                   "the cache has %" PRId64 " entries for a batch of %" PRId64 ": set cache_batch_idx",
                   problem->cache_entries, problem->batch);
  return resolve_rotary(problem, appends, error);
}

static bool resolve_serving(flasht_problem *problem, ft_error *error) {
  if (problem->invariant && problem->splits > 1)
    return FT_FAIL(error, FT_INVALID, "splits is %d, and invariant splits no keys: leave splits at 0", problem->splits);
  if (problem->invariant) problem->splits = 1;
  if (problem->draft_mask && !problem->mask.data)
    return FT_FAIL(error, FT_INVALID, "draft_mask is set, and there is no mask");
  if (problem->latent) problem->v_descale = problem->k_descale;
  return !((problem->latent || problem->qv.data) && problem->rotary_cos) ||
         FT_FAIL(error, FT_UNSUPPORTED, "latent and qv go with no rotary: turn the queries and new keys first");
}

static bool check_origin(const flasht_problem *problem, ft_error *error) {
  const flasht_origin *origin = &problem->origin;
  if (origin->row == FLASHT_AUTO && origin->key != 0) return FT_FAIL(error, FT_INVALID, "origin.key needs origin.row");
  if (origin->row != FLASHT_AUTO && (ft_is_ragged(problem) || ft_has_cache(problem)))
    return FT_FAIL(error, FT_UNSUPPORTED,
                   "origin.row goes with no ragged batch and no cache: make a call for each sequence");
  if (!check_size("origin.batch", origin->batch, error) || !check_size("origin.head", origin->head, error))
    return false;
  return (origin->heads == 0 ||
          check_range("origin.heads", origin->heads, origin->head + problem->heads, FT_MAX_SIZE, error)) &&
         (origin->row == FLASHT_AUTO ||
          (check_range("origin.row", origin->row, 0, FT_MAX_SIZE - problem->q_length, error) &&
           check_range("origin.key", origin->key, 0, FT_MAX_SIZE - problem->kv_length, error)));
}

static bool check_backward(const flasht_problem *problem, ft_error *error) {
  if (problem->out_residual && (ft_has_cache(problem) || problem->kv_dtype == FLASHT_E4M3 || problem->quantize))
    return FT_FAIL(error, FT_INVALID, "out_residual is for the backward pass, which takes no cache and no e4m3");
  if (problem->pass != FLASHT_BACKWARD) return true;
  if (problem->d_bias.data && !problem->bias.data)
    return FT_FAIL(error, FT_INVALID, "d_bias is set, and there is no bias");
  return !problem->d_sinks || problem->sinks || FT_FAIL(error, FT_INVALID, "d_sinks is set, and there are no sinks");
}

static bool check_descales(const char *name, const flasht_tensor *descales, bool is_e4m3, ft_error *error) {
  if (descales->data && !is_e4m3)
    return FT_FAIL(error, FT_INVALID, "%s_descale is set, and %s is not e4m3: put it into the scale", name, name);
  const int64_t strides[] = {descales->batch_stride, descales->row_stride, descales->head_stride};
  for (size_t i = 0; descales->data && i < FT_COUNT(strides); i++)
    if (!check_size("a stride", strides[i], error))
      return FT_FAIL(error, FT_INVALID, "in %s_descale, %s", name, error->message);
  return true;
}

static const char *obstacle_to_e4m3(const flasht_problem *problem, bool q, bool kv) {
  if (q && !kv) return "an e4m3 q needs e4m3 k and v too";
  if (problem->quantize && kv) return "quantize takes 16-bit q, k and v, and no cache";
  return q && problem->rotary_cos ? "rotary needs 16-bit queries and new keys" : NULL;
}

static bool check_e4m3(const flasht_problem *problem, ft_error *error) {
  const bool q = problem->q_dtype == FLASHT_E4M3, kv = problem->kv_dtype == FLASHT_E4M3;
  if ((!q && problem->q_dtype && problem->q_dtype != problem->dtype) ||
      (!kv && problem->kv_dtype && problem->kv_dtype != problem->dtype))
    return FT_FAIL(error, FT_UNSUPPORTED, "q_dtype and kv_dtype must each be the problem's dtype or FLASHT_E4M3");
  const char *obstacle = obstacle_to_e4m3(problem, q, kv);
  if (obstacle) return FT_FAIL(error, FT_UNSUPPORTED, "%s", obstacle);
  return check_descales("q", &problem->q_descale, q, error) && check_descales("k", &problem->k_descale, kv, error) &&
         check_descales("v", &problem->v_descale, kv, error);
}

// A merge sees only the output, and takes a ragged one as a single long sequence.
static void keep_only_the_output(flasht_problem *problem) {
  const flasht_problem whole = *problem;
  flasht_problem_init(problem);
  problem->pass = FLASHT_MERGE;
  problem->dtype = whole.dtype;
  problem->batch = ft_is_ragged(&whole) ? 1 : whole.batch;
  problem->heads = whole.heads;
  problem->q_length = ft_is_ragged(&whole) ? whole.total_q : whole.q_length;
  problem->head_dim = whole.value_dim == FLASHT_AUTO ? whole.head_dim : whole.value_dim;
  problem->out = whole.out;
  problem->lse = whole.lse;
  problem->device = whole.device;
  if (!whole.running_out.data) return;
  problem->running_out = whole.running_out;
  problem->running_lse = whole.running_lse;
  problem->out_residual = whole.out_residual;
}

static bool resolve_copy(flasht_problem *problem, ft_error *error) {
  if (problem->pass < 0 || problem->pass >= FT_PASS_COUNT)
    return FT_FAIL(error, FT_UNSUPPORTED, "pass is %d: set it to one of enum flasht_pass", problem->pass);
  if (problem->pass == FLASHT_MERGE) keep_only_the_output(problem);
  return ft_check_mods(problem, error) && check_raggedness(problem, error) && resolve_sizes(problem, error) &&
         resolve_options(problem, error) && check_modifiers(problem, error) && resolve_cache(problem, error) &&
         resolve_serving(problem, error) && check_origin(problem, error) && ft_check_band(problem, error) &&
         check_backward(problem, error) && check_e4m3(problem, error) && ft_resolve_tensors(problem, error);
}

bool ft_resolve_problem(const flasht_problem *given, flasht_problem *problem, ft_error *error) {
  return copy_any_release(given, problem, error) && resolve_copy(problem, error);
}

bool ft_resolve_for_pass(const flasht_problem *given, int pass, flasht_problem *problem, ft_error *error) {
  if (!copy_any_release(given, problem, error)) return false;
  problem->pass = pass;
  return resolve_copy(problem, error);
}

// Such as a Perceiver's. Only split keys can fill a large GPU then.
static bool has_few_rows_on_many_keys(const flasht_problem *problem) {
  const double blocks = (double)ft_divide_up(problem->q_length, 128) * (double)(problem->batch * problem->heads);
  const bool chosen_by_caller = problem->splits > 0 || (problem->schedule && *problem->schedule);
  const bool sees_all = problem->window_left < 0 && problem->chunk == 0 && problem->causal != FLASHT_CAUSAL_TOP_LEFT;
  return blocks <= FEW_BLOCKS && problem->kv_length >= MANY_KEYS && sees_all && !chosen_by_caller &&
         problem->dropout == 0 && !ft_is_ragged(problem) && !ft_has_cache(problem);
}

// Blocks of packed heads are slower on prompts. They pay where decoding may share the batch, or keys must be split.
static bool is_mixed(const flasht_problem *problem) {
  const int64_t tokens = ft_is_ragged(problem) ? problem->total_q : problem->batch * problem->q_length;
  const bool may_decode = ft_is_ragged(problem) && problem->batch > 1 && tokens < MIXED_ROWS * problem->batch;
  const double blocks = (double)ft_divide_up(tokens, 128) * (double)problem->heads;
  return ft_has_cache(problem) && (may_decode || (blocks <= MIXED_BLOCKS && problem->kv_length >= MANY_KEYS));
}

ft_shape ft_shape_of(const flasht_problem *problem) {
  if (problem->q_length <= DECODE_ROWS || problem->splits > 1 || has_few_rows_on_many_keys(problem))
    return FT_SHAPE_DECODE;
  if (is_mixed(problem)) return FT_SHAPE_MIXED;
  return problem->kv_length <= SHORT_KEYS ? FT_SHAPE_SHORT : FT_SHAPE_LONG;
}

bool ft_may_have_shape(const flasht_problem *problem, ft_shape shape) {
  const int64_t longest =
      ft_is_ragged(problem) && problem->total_q > problem->q_length ? problem->total_q : problem->q_length;
  if (shape == FT_SHAPE_DECODE) return true;
  if (longest <= DECODE_ROWS || problem->splits > 1) return false;
  if (shape == FT_SHAPE_MIXED) return ft_has_cache(problem);
  return shape == FT_SHAPE_SHORT || problem->kv_length > SHORT_KEYS || problem->total_k > SHORT_KEYS;
}

static ft_digest digest_of(const flasht_problem *problem, ft_mod_kind kind) {
  const ft_mod *mod = ft_mod_of(problem, kind);
  return mod ? mod->digest : (ft_digest){{0}};
}

ft_key ft_whole_key_of(const flasht_problem *problem, int arch) {
  return (ft_key){.arch = arch,
                  .pass = problem->pass,
                  .dtype = problem->dtype == FLASHT_FP16 ? FT_FP16 : FT_BF16,
                  .head_dim = (int)problem->head_dim,
                  .value_dim = (int)problem->value_dim,
                  .causal = problem->causal != FLASHT_CAUSAL_NONE || problem->window_right >= 0,
                  .features = {[FT_WINDOW] = problem->window_left >= 0,
                               [FT_CHUNK] = problem->chunk > 0,
                               [FT_SOFTCAP] = problem->softcap > 0,
                               [FT_ALIBI] = problem->alibi_slopes != NULL,
                               [FT_SINKS] = problem->sinks != NULL,
                               [FT_RAGGED] = ft_is_ragged(problem),
                               [FT_CACHE] = ft_has_cache(problem),
                               [FT_PAGED] = problem->page_table != NULL,
                               [FT_DROPOUT] = problem->dropout > 0,
                               [FT_MASKED] = problem->mask.data && !problem->draft_mask,
                               [FT_BLOCK_MASKED] = problem->block_mask.data != NULL,
                               [FT_BIASED] = problem->bias.data != NULL,
                               [FT_FLOAT_BIAS] = problem->bias.data && problem->bias_dtype == FLASHT_FP32,
                               [FT_BIAS_GRADIENT] = problem->d_bias.data != NULL,
                               [FT_DETERMINISTIC] = problem->deterministic != 0,
                               [FT_ALL_E4M3] = problem->q_dtype == FLASHT_E4M3,
                               [FT_KV_E4M3] = problem->kv_dtype == FLASHT_E4M3,
                               [FT_BLOCK_DESCALES] = ft_has_block_descales(problem),
                               [FT_QUANTIZE] = problem->quantize != 0,
                               [FT_INVARIANT] = problem->invariant != 0,
                               [FT_DRAFT_MASK] = problem->draft_mask != 0,
                               [FT_LATENT] = problem->latent != 0,
                               [FT_TWO_PART_Q] = problem->qv.data != NULL,
                               [FT_TABLE_GRADIENTS] = ft_has_table_gradients(problem),
                               [FT_SHARE] = problem->origin.row != FLASHT_AUTO || problem->origin.batch ||
                                            problem->origin.head || problem->origin.heads,
                               [FT_RUNNING] = problem->running_out.data != NULL},
                  .mods = {digest_of(problem, FT_MASK_MOD), digest_of(problem, FT_SCORE_MOD)},
                  .shape = (int)ft_shape_of(problem)};
}

ft_key ft_key_of(const flasht_problem *problem, int arch) { return ft_essential_key(ft_whole_key_of(problem, arch)); }
