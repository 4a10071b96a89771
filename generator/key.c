#include "generator/key.h"

#include <ctype.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <strings.h>

#include "generator/mod_band.h"
#include "generator/overrides.h"

static const char *const DTYPE_SPELLINGS[FT_DTYPE_COUNT][4] = {
    [FT_FP16] = {"fp16", "float16", "half", "f16"},
    [FT_BF16] = {"bf16", "bfloat16", "bfloat", "bfp16"},
    [FT_E4M3] = {"e4m3", "fp8", "float8_e4m3fn", "float8"},
};

static const char *const SHAPE_NAMES[FT_SHAPE_COUNT] = {"long", "short", "decode", "mixed"};

static const char *const PASS_SPELLINGS[FT_PASS_COUNT][3] = {
    [FT_FORWARD] = {"forward", "fwd", "fw"},
    [FT_BACKWARD] = {"backward", "bwd", "bw"},
    [FT_MERGE] = {"merge"},
};

#define FEATURE_WORD(id, word) word,
static const char *const FEATURE_NAMES[] = {FT_FEATURES(FEATURE_WORD)};

const char *ft_dtype_name(int dtype) { return DTYPE_SPELLINGS[dtype][0]; }

ft_key_text ft_format_key(const ft_key *key) {
  static const char *const INSTRUMENTS[] = {"", " instrument=timed", " instrument=bare"};
  ft_key_text result;  // with room for every part at its longest
  char *end = result.text;
  end += sprintf(end, "arch=sm_%d dtype=%s head_dim=%d", key->arch, ft_dtype_name(key->dtype), key->head_dim);
  if (key->value_dim != key->head_dim) end += sprintf(end, " value_dim=%d", key->value_dim);
  if (key->pass != FT_FORWARD) end = stpcpy(stpcpy(end, " pass="), PASS_SPELLINGS[key->pass][0]);
  if (key->causal) end = stpcpy(end, " causal=1");
  for (int i = 0; i < FT_FEATURE_COUNT; i++)
    if (key->features[i]) end += sprintf(end, " %s=1", FEATURE_NAMES[i]);
  for (int kind = 0; kind < FT_MOD_KINDS; kind++)
    if (ft_is_set(key->mods[kind]))
      end += sprintf(end, " %s=%s", ft_mod_names[kind], ft_format_digest(key->mods[kind]).text);
  if (key->shape != FT_SHAPE_LONG) end = stpcpy(stpcpy(end, " shape="), SHAPE_NAMES[key->shape]);
  stpcpy(end, INSTRUMENTS[key->instrument]);
  return result;
}

// Where each sequence has its own lengths, the kernels' diagonals follow from those and cannot be set freely.
static void replace_band(ft_key *key) {
  const ft_mod *mod = ft_find_mod(key->mods[FT_MASK_MOD], FT_MASK_MOD);
  if (!mod || key->features[FT_RAGGED] || key->features[FT_CACHE]) return;
  const ft_mod_band found = ft_find_band(mod, &(ft_corner){0});
  key->causal |= found.band.has_high, key->features[FT_WINDOW] |= found.band.has_low;
  if (found.is_band) key->mods[FT_MASK_MOD] = (ft_digest){0};
}

ft_key ft_essential_key(ft_key key) {
  int *has = key.features;
  replace_band(&key);
  has[FT_ALL_E4M3] |= key.dtype == FT_E4M3 || has[FT_QUANTIZE];
  has[FT_KV_E4M3] &= !has[FT_ALL_E4M3];
  has[FT_BLOCK_DESCALES] = has[FT_QUANTIZE] || (has[FT_BLOCK_DESCALES] && (has[FT_ALL_E4M3] || has[FT_KV_E4M3]));
  if (key.dtype == FT_E4M3) key.dtype = FT_BF16;
  if (key.shape == FT_SHAPE_MIXED && !has[FT_CACHE]) key.shape = FT_SHAPE_LONG;
  if (key.pass == FT_FORWARD) has[FT_BIAS_GRADIENT] = has[FT_DETERMINISTIC] = has[FT_TABLE_GRADIENTS] = 0;
  if (key.pass == FT_BACKWARD) has[FT_SINKS] = has[FT_INVARIANT] = 0, key.shape = FT_SHAPE_LONG;
  // Other kernels need only a share's diagonal.
  has[FT_SHARE] &=
      has[FT_CHUNK] || has[FT_DROPOUT] || ft_is_set(key.mods[FT_MASK_MOD]) || ft_is_set(key.mods[FT_SCORE_MOD]);
  has[FT_RUNNING] &= key.pass == FT_MERGE;
  if (key.pass != FT_MERGE) return key;
  return (ft_key){.arch = key.arch,
                  .pass = FT_MERGE,
                  .dtype = key.dtype,
                  .head_dim = key.value_dim,
                  .value_dim = key.value_dim,
                  .features = {[FT_RUNNING] = has[FT_RUNNING]}};
}

static bool check_dimension(const char *name, int size, int most, ft_error *error) {
  return (size > 0 && size <= most && size % 8 == 0) ||
         FT_FAIL(error, size > 0 ? FT_UNSUPPORTED : FT_INVALID, "%s is %d: it must be a multiple of 8 from 8 to %d%s",
                 name, size, most, size > 0 && size < most ? "; pad with zeros" : "");
}

static const char *obstacle_to_serving(const ft_key *key) {
  const int *has = key->features;
  const bool has_tile_lists = has[FT_MASKED] || has[FT_BLOCK_MASKED] || ft_is_set(key->mods[FT_MASK_MOD]);
  if (has[FT_INVARIANT] && (has_tile_lists || has[FT_DROPOUT] || has[FT_ALL_E4M3] || has[FT_BLOCK_DESCALES]))
    return "invariant goes with no mask, block mask, mask_mod, dropout, e4m3 queries or block descales";
  if ((has[FT_DRAFT_MASK] || has[FT_LATENT] || has[FT_TWO_PART_Q]) && !has[FT_CACHE])
    return "draft_mask, latent and qv need a cache";
  if (has[FT_DRAFT_MASK] && has_tile_lists) return "draft_mask goes with no other mask, block mask or mask_mod";
  if (has[FT_LATENT] && key->value_dim > key->head_dim) return "latent needs a value_dim of at most head_dim";
  if (has[FT_TWO_PART_Q] && (key->value_dim >= key->head_dim || has[FT_ALL_E4M3] || has[FT_DROPOUT]))
    return "qv needs a value_dim below head_dim, 16-bit queries and no dropout";
  return NULL;
}

static const char *obstacle_to(const ft_key *key) {
  const int *has = key->features;
  const bool is_wide = key->head_dim > 256 || key->value_dim > 256, has_e4m3 = has[FT_ALL_E4M3] || has[FT_KV_E4M3];
  if (key->pass == FT_BACKWARD && has[FT_CACHE]) return "a KV cache has no backward pass: use plain k and v";
  if (key->pass == FT_BACKWARD && has_e4m3) return "e4m3 has no backward pass";
  if (has[FT_TABLE_GRADIENTS] && !ft_is_set(key->mods[FT_SCORE_MOD])) return "tables' gradients need a score_mod";
  if (has[FT_TABLE_GRADIENTS] && has[FT_DETERMINISTIC])
    return "the gradient of a score_mod's table is added up in no fixed order, so it cannot be deterministic: give the "
           "table no gradient, or pass the whole bias";
  if (has[FT_QUANTIZE] && has[FT_CACHE]) return "quantize takes 16-bit q, k and v, and no cache";
  if (has_e4m3 && (key->head_dim % 16 != 0 || key->value_dim % 16 != 0))
    return "e4m3 needs head dimensions that are multiples of 16: pad with zeros";
  if (has[FT_ALL_E4M3] && is_wide) return "e4m3 queries take head dimensions up to 256";
  return has[FT_ALL_E4M3] && has[FT_DROPOUT] ? "dropout needs 16-bit queries" : obstacle_to_serving(key);
}

bool ft_check_key(const ft_key *key, ft_error *error) {
  enum { MAX_HEAD_DIM = 576, MAX_VALUE_DIM = 512 };
  const char *obstacle = obstacle_to(key);
  return check_dimension("head_dim", key->head_dim, MAX_HEAD_DIM, error) &&
         check_dimension("value_dim", key->value_dim, MAX_VALUE_DIM, error) &&
         (!obstacle || FT_FAIL(error, FT_UNSUPPORTED, "%s", obstacle));
}

static const char *after_prefix(const char *text, const char *prefix) {
  const size_t length = strlen(prefix);
  return strncasecmp(text, prefix, length) == 0 ? text + length : text;
}

bool ft_parse_arch(const char *text, int *arch, ft_error *error) {
  const char *digits = after_prefix(after_prefix(text, "sm"), "compute");
  if (digits != text && (*digits == '_' || *digits == '-')) digits++;
  char *end = NULL;
  long number = isdigit((unsigned char)*digits) ? strtol(digits, &end, 10) : 0;
  if (end && number < 100 && end[0] == '.' && isdigit((unsigned char)end[1])) {
    number = number * 10 + (end[1] - '0');
    end += 2;
  }
  if (end && *end && strchr("aAfF", *end)) end++;
  // A pack holds machine code alone, so TORCH_CUDA_ARCH_LIST's +PTX adds nothing.
  if (!end || *after_prefix(end, "+ptx") != '\0' || number < 20 || number > 999)
    return FT_FAIL(error, FT_INVALID, "'%s' is not an architecture: write it as sm_90, 90 or 9.0", text);
  *arch = (int)number;
  return true;
}

bool ft_parse_dtype(const char *text, int *dtype, ft_error *error) {
  for (*dtype = 0; *dtype < FT_DTYPE_COUNT; ++*dtype)
    for (size_t i = 0; i < FT_COUNT(DTYPE_SPELLINGS[0]); i++)
      if (strcasecmp(after_prefix(text, "torch."), DTYPE_SPELLINGS[*dtype][i]) == 0) return true;
  return FT_FAIL(error, FT_UNSUPPORTED, "dtype '%s' is not supported: use fp16, bf16 or e4m3", text);
}

bool ft_parse_pass(const char *text, int *pass, ft_error *error) {
  for (*pass = 0; *pass < FT_PASS_COUNT; ++*pass)
    for (size_t i = 0; i < FT_COUNT(PASS_SPELLINGS[0]) && PASS_SPELLINGS[*pass][i]; i++)
      if (strcasecmp(text, PASS_SPELLINGS[*pass][i]) == 0) return true;
  return FT_FAIL(error, FT_INVALID, "'%s' is not a pass: use forward, backward or merge", text);
}

bool ft_parse_shape(const char *text, int *shape, ft_error *error) {
  for (*shape = 0; *shape < FT_SHAPE_COUNT; ++*shape)
    if (strcasecmp(text, SHAPE_NAMES[*shape]) == 0) return true;
  return FT_FAIL(error, FT_INVALID, "'%s' is not a shape class: use long, short, decode or mixed", text);
}

static bool parse_dimension(const char *text, int *dimension, ft_error *error) {
  char *end = NULL;
  const long number = strtol(text, &end, 10);
  *dimension = (int)number;
  return (*end == '\0' && number > 0 && number < 100000) ||
         FT_FAIL(error, FT_INVALID, "'%s' is not a head dimension", text);
}

static bool parse_switch(const char *text, int *on, ft_error *error) {
  static const char *const WORDS[] = {"0", "1", "false", "true", "off", "on", "no", "yes"};
  for (int i = 0; i < (int)FT_COUNT(WORDS); i++) {
    *on = i % 2;
    if (strcmp(text, WORDS[i]) == 0) return true;
  }
  return FT_FAIL(error, FT_INVALID, "'%s' is neither 0 nor 1: a key says whether a feature is on, and not its value",
                 text);
}

static bool parse_field(const char *name, const char *value, ft_key *key, ft_error *error) {
  const struct {
    const char *name;
    bool (*parse)(const char *, int *, ft_error *);
    int *field;
  } fields[] = {{"arch", ft_parse_arch, &key->arch},           {"dtype", ft_parse_dtype, &key->dtype},
                {"head_dim", parse_dimension, &key->head_dim}, {"value_dim", parse_dimension, &key->value_dim},
                {"pass", ft_parse_pass, &key->pass},           {"causal", parse_switch, &key->causal},
                {"shape", ft_parse_shape, &key->shape}};
  for (size_t i = 0; i < FT_COUNT(fields); i++)
    if (strcmp(name, fields[i].name) == 0) return fields[i].parse(value, fields[i].field, error);
  for (int i = 0; i < FT_FEATURE_COUNT; i++)
    if (strcmp(name, FEATURE_NAMES[i]) == 0) return parse_switch(value, &key->features[i], error);
  for (int kind = 0; kind < FT_MOD_KINDS; kind++)
    if (strcmp(name, ft_mod_names[kind]) == 0) return ft_parse_digest(value, &key->mods[kind], error);
  return FT_FAIL(error, FT_INVALID, "'%s' is no part of a key; schedule overrides go after a ';'", name);
}

bool ft_parse_key(const char *text, ft_key *key, ft_error *error) {
  ft_overrides pairs;
  if (!ft_parse_overrides(text, &pairs, error)) return false;
  *key = (ft_key){.dtype = -1};
  char *rest = NULL;
  for (char *value = strtok_r(pairs.text, " ", &rest); value; value = strtok_r(NULL, " ", &rest)) {
    const char *name = strsep(&value, "=");
    if (!parse_field(name, value, key, error)) return false;
  }
  if (!key->arch || key->dtype < 0 || !key->head_dim)
    return FT_FAIL(error, FT_INVALID, "a key needs arch, dtype and head_dim");
  if (!key->value_dim) key->value_dim = key->head_dim;
  key->features[FT_CACHE] |= key->features[FT_PAGED];
  key->features[FT_BIASED] |= key->features[FT_FLOAT_BIAS] | key->features[FT_BIAS_GRADIENT];
  *key = ft_essential_key(*key);
  return true;
}
