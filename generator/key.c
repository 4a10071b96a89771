#include "generator/key.h"

#include <ctype.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <strings.h>

static const char *const DTYPE_SPELLINGS[FT_DTYPE_COUNT][4] = {
    [FT_FP16] = {"fp16", "float16", "half", "f16"},
    [FT_BF16] = {"bf16", "bfloat16", "bfloat", "bfp16"},
};

static const char *const SHAPE_NAMES[FT_SHAPE_COUNT] = {"long", "short", "decode"};

static const char *const PASS_NAMES[FT_PASS_COUNT] = {"forward", "backward", "merge"};

const char *ft_dtype_name(int dtype) { return DTYPE_SPELLINGS[dtype][0]; }

ft_key_text ft_format_key(const ft_key *key) {
  static const char *const FEATURES[FT_FEATURE_COUNT] = {
      " window=1",     " chunk=1", " softcap=1",    " alibi=1",         " sinks=1",
      " ragged=1",     " cache=1", " paged=1",      " dropout=1",       " mask=1",
      " block_mask=1", " bias=1",  " float_bias=1", " bias_gradient=1", " deterministic=1"};
  static const char *const INSTRUMENTS[] = {"", " instrument=timed", " instrument=bare"};
  ft_key_text result;  // with room for every part at its longest
  char *end = result.text;
  end += sprintf(end, "arch=sm_%d dtype=%s head_dim=%d", key->arch, ft_dtype_name(key->dtype), key->head_dim);
  if (key->value_dim != key->head_dim) end += sprintf(end, " value_dim=%d", key->value_dim);
  if (key->pass != FT_FORWARD) end = stpcpy(stpcpy(end, " pass="), PASS_NAMES[key->pass]);
  if (key->causal) end = stpcpy(end, " causal=1");
  for (int i = 0; i < FT_FEATURE_COUNT; i++) end = stpcpy(end, key->features[i] ? FEATURES[i] : "");
  if (key->shape != FT_SHAPE_LONG) end = stpcpy(stpcpy(end, " shape="), SHAPE_NAMES[key->shape]);
  stpcpy(end, INSTRUMENTS[key->instrument]);
  return result;
}

ft_key ft_essential_key(ft_key key) {
  if (key.pass == FT_FORWARD) key.features[FT_BIAS_GRADIENT] = key.features[FT_DETERMINISTIC] = 0;
  if (key.pass == FT_BACKWARD) key.features[FT_SINKS] = 0, key.shape = FT_SHAPE_LONG;
  if (key.pass != FT_MERGE) return key;
  return (ft_key){
      .arch = key.arch, .pass = FT_MERGE, .dtype = key.dtype, .head_dim = key.value_dim, .value_dim = key.value_dim};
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
  if (!end || *after_prefix(end, "a") != '\0' || number < 20 || number > 999)
    return FT_FAIL(error, FT_INVALID, "'%s' is not an architecture: write it as sm_90, 90 or 9.0", text);
  *arch = (int)number;
  return true;
}

bool ft_parse_dtype(const char *text, int *dtype, ft_error *error) {
  for (*dtype = 0; *dtype < FT_DTYPE_COUNT; ++*dtype)
    for (size_t i = 0; i < FT_COUNT(DTYPE_SPELLINGS[0]); i++)
      if (strcasecmp(after_prefix(text, "torch."), DTYPE_SPELLINGS[*dtype][i]) == 0) return true;
  return FT_FAIL(error, FT_UNSUPPORTED, "dtype '%s' is not supported: use fp16 or bf16", text);
}

bool ft_parse_pass(const char *text, int *pass, ft_error *error) {
  for (*pass = 0; *pass < FT_PASS_COUNT; ++*pass)
    if (strcasecmp(text, PASS_NAMES[*pass]) == 0) return true;
  return FT_FAIL(error, FT_INVALID, "'%s' is not a pass: use forward, backward or merge", text);
}

bool ft_parse_shape(const char *text, int *shape, ft_error *error) {
  for (*shape = 0; *shape < FT_SHAPE_COUNT; ++*shape)
    if (strcasecmp(text, SHAPE_NAMES[*shape]) == 0) return true;
  return FT_FAIL(error, FT_INVALID, "'%s' is not a shape class: use long, short or decode", text);
}
