// The problems that stand for a key. Sizes and features' values that the command line gives come first.
#include <math.h>

#include "cli/tune/job.h"
#include "runtime/problem.h"

enum { TOKENS = 16384, HIDDEN = 2048, MOST_HEADS = 64, WIDEST_PLAIN_HEAD = 256 };

static void default_to(int64_t *field, int64_t value) {
  if (*field == FLASHT_AUTO) *field = value;
}

static int64_t value_if(int on, int64_t given, int64_t usual) { return !on ? 0 : given > 0 ? given : usual; }

static void turn_features_on(const ft_key *key, options *result) {
  const int *has = key->features;
  result->window[0] = !has[FT_WINDOW] ? -1 : result->window[0] >= 0 ? result->window[0] : 1023;
  result->chunk = value_if(has[FT_CHUNK], result->chunk, 2048);
  result->page_size = value_if(has[FT_PAGED], result->page_size, 16);
  if (has[FT_SOFTCAP] && result->softcap == 0) result->softcap = 50;
  if (has[FT_DROPOUT] && result->dropout == 0) result->dropout = 0.1;
  result->alibi = has[FT_ALIBI], result->sinks = has[FT_SINKS];
  result->ragged = has[FT_RAGGED], result->cache = has[FT_CACHE];
  result->mask = has[FT_MASKED], result->block_mask = has[FT_BLOCK_MASKED];
  result->bias = has[FT_BIASED], result->float_bias = has[FT_FLOAT_BIAS];
  result->bias_gradient = has[FT_BIAS_GRADIENT], result->deterministic = has[FT_DETERMINISTIC];
  result->invariant = has[FT_INVARIANT], result->draft_mask = has[FT_DRAFT_MASK];
  result->latent = has[FT_LATENT], result->qv = has[FT_TWO_PART_Q];
  result->share = has[FT_SHARE];
  result->table_gradients = has[FT_TABLE_GRADIENTS];
  for (ft_mod_kind kind = 0; kind < FT_MOD_KINDS; kind++) {
    const ft_mod *mod = ft_find_mod(key->mods[kind], kind);
    result->mods[kind] = mod ? mod->text : NULL;
  }
  result->quantize = has[FT_QUANTIZE];
  result->e4m3 = has[FT_ALL_E4M3] && !has[FT_QUANTIZE];
  result->e4m3_kv = has[FT_KV_E4M3];
  result->block_descales = has[FT_BLOCK_DESCALES] && !has[FT_QUANTIZE];
}

static void choose_sizes(const ft_key *key, options *result) {
  if (key->shape == FT_SHAPE_DECODE) {
    default_to(&result->q_length, 1);
    default_to(&result->kv_length, 8192);
    default_to(&result->batch, 16);
    if (result->heads == FLASHT_AUTO) default_to(&result->kv_heads, key->head_dim > WIDEST_PLAIN_HEAD ? 1 : 8);
    default_to(&result->heads, ft_divide_up(32, result->kv_heads > 0 ? result->kv_heads : 1) * result->kv_heads);
    return;
  }
  if (key->shape == FT_SHAPE_MIXED) {
    default_to(&result->q_length, 256);
    default_to(&result->kv_length, 16384);
    default_to(&result->batch, 2);
  }
  default_to(&result->q_length, key->pass == FT_BACKWARD ? 4096 : key->shape == FT_SHAPE_SHORT ? 2048 : 8192);
  default_to(&result->kv_length, result->q_length);
  default_to(&result->batch, ft_divide_up(TOKENS, result->q_length > 0 ? result->q_length : 1));
  const int64_t group = result->kv_heads > 0 ? result->kv_heads : 1;
  const int64_t heads = key->head_dim > HIDDEN / MOST_HEADS ? HIDDEN / key->head_dim : MOST_HEADS;
  default_to(&result->heads, ft_divide_up(heads, group) * group);
}

options timed_options(const options *given, const ft_key *key) {
  options result = *given;
  result.archs = (int_list){{key->arch}, 1};
  result.passes = (int_list){{key->pass}, 1};
  result.dtypes = (int_list){{key->dtype}, 1};
  result.head_dims = (int_list){{key->head_dim}, 1};
  result.value_dims = (int_list){{key->value_dim}, 1};
  result.masks = (int_list){{key->causal && (given->window[1] < 0 || given->top_left)}, 1};
  turn_features_on(key, &result);
  choose_sizes(key, &result);
  return result;
}

options checked_options(const options *timed) {
  options result = *timed;
  result.batch = ft_at_most(timed->batch, 2);
  result.heads = ft_at_most(timed->heads, 2);
  result.kv_heads = 1;
  result.q_length = ft_at_most(timed->q_length, 333);
  result.kv_length = ft_at_most(timed->kv_length, 777);
  if (timed->window[0] >= 0) result.window[0] = ft_at_most(timed->window[0], 500);
  result.chunk = ft_at_most(timed->chunk, 600);
  // Larger scores make maxima move. The quantizer's rule is for the usual ones.
  result.scale = (timed->quantize ? 1 : 2) / sqrt(timed->head_dims.values[0]);
  return result;
}
