#include "cli/options.h"

#include <ctype.h>
#include <inttypes.h>
#include <stdio.h>
#include <string.h>
#include <strings.h>

#include "cli/child.h"
#include "cli/mods.h"
#include "cli/option_rules.h"
#include "runtime/flasht.h"

enum { NATIVE = -1 };

// Options that add up when they are repeated. Any other has one value.
static const option_set CUMULATIVE = ONLY(ARCH) | ONLY(HEAD_DIM) | ONLY(VALUE_DIM) | ONLY(DTYPE) | ONLY(PASS) |
                                     ONLY(SHAPE) | ONLY(BLOCK_SIZE) | ONLY(SET) | ONLY(LIST);

static bool parse_arch_or_native(const char *text, int *arch, ft_error *error) {
  *arch = NATIVE;
  return strcasecmp(text, "native") == 0 || ft_parse_arch(text, arch, error);
}

static bool parse_candidates(const char *text, int64_t *count, ft_error *error) {
  return parse_count(text, count, error) &&
         (*count >= 3 || FT_FAIL(error, FT_INVALID, "the plain, derived and present schedules make at least 3"));
}

static bool parse_softcap(const char *text, double *softcap, ft_error *error) {
  return parse_real(text, softcap, error) &&
         (*softcap >= 0 || FT_FAIL(error, FT_INVALID, "'%s' is not 0 or more", text));
}

static bool parse_rate(const char *text, double *rate, ft_error *error) {
  return parse_real(text, rate, error) &&
         ((*rate >= 0 && *rate <= 1) || FT_FAIL(error, FT_INVALID, "'%s' is not from 0 to 1", text));
}

static bool parse_page_size(const char *text, options *result, ft_error *error) {
  result->cache = true;
  return parse_count(text, &result->page_size, error) &&
         (result->page_size > 0 || FT_FAIL(error, FT_INVALID, "a page holds at least one key"));
}

static bool parse_bias(const char *text, options *result, ft_error *error) {
  static const char *const SPELLINGS[] = {"fp32", "float32", "float", "f32"};
  result->bias = true;
  result->float_bias = false;
  for (size_t i = 0; i < FT_COUNT(SPELLINGS); i++) result->float_bias |= strcasecmp(text, SPELLINGS[i]) == 0;
  return !*text || result->float_bias ||
         FT_FAIL(error, FT_INVALID, "'%s' is not fp32; --bias alone takes the inputs' dtype", text);
}

static bool parse_e4m3(const char *text, options *result, ft_error *error) {
  result->e4m3 = !*text;
  result->e4m3_kv = !result->e4m3;
  return !*text || strcasecmp(text, "kv") == 0 ||
         FT_FAIL(error, FT_INVALID, "'%s' is not kv; --e4m3 alone takes q too", text);
}

static bool parse_mod(const char *text, ft_mod_kind kind, options *result, ft_error *error) {
  if (!result->mod_arguments[kind]) result->mod_arguments[kind] = text;
  return take_mod(text, kind, &result->mods[kind], error);
}

// Takes _ for -, and either case.
static bool same_word(const char *typed, size_t length, const char *word) {
  if (strlen(word) != length) return false;
  for (size_t i = 0; i < length; i++)
    if ((typed[i] == '_' ? '-' : tolower((unsigned char)typed[i])) != word[i]) return false;
  return true;
}

static bool parse_alignment(const char *text, options *result, ft_error *error) {
  result->top_left = same_word(text, strlen(text), "top-left");
  if (*text && !result->top_left && !same_word(text, strlen(text), "bottom-right"))
    return FT_FAIL(error, FT_INVALID, "'%s' is neither bottom-right nor top-left; for no mask, use --no-causal", text);
  return add_value(&result->masks, 1, error);
}

static bool add_overrides(const char *text, ft_overrides *overrides, ft_error *error) {
  ft_overrides added;
  char joined[2 * sizeof added.text];
  if (!ft_parse_overrides(text, &added, error)) return false;
  snprintf(joined, sizeof joined, "%s %s", overrides->text, added.text);
  return ft_parse_overrides(joined, overrides, error);
}

static bool add_block_size(const char *text, ft_overrides *overrides, ft_error *error) {
  int64_t sizes[2];
  char pair[64];
  if (!parse_tile(text, sizes, error)) return false;
  snprintf(pair, sizeof pair, "block_size=%" PRId64 "x%" PRId64, sizes[0], sizes[1]);
  return add_overrides(pair, overrides, error);
}

// An unset shell variable gives an empty name.
static bool take_path(const char *text, const char **path, ft_error *error) {
  if (!*path || strcmp(*path, text) != 0) *path = text;
  return *text || FT_FAIL(error, FT_INVALID, "the name is empty");
}

static bool add_list(const char *text, options *result, ft_error *error) {
  if (result->list_count == MAX_LISTS) return FT_FAIL(error, FT_INVALID, "there are over %d: join them", MAX_LISTS);
  return take_path(text, &result->lists[result->list_count++], error);
}

static bool apply(option_id id, const char *value, options *result, ft_error *error) {
  switch (id) {
    case ARCH: return parse_list(value, parse_arch_or_native, &result->archs, error);
    case HEAD_DIM: return parse_list(value, parse_dimension, &result->head_dims, error);
    case VALUE_DIM: return parse_list(value, parse_dimension, &result->value_dims, error);
    case DTYPE: return parse_list(value, ft_parse_dtype, &result->dtypes, error);
    case SHAPE: return parse_list(value, ft_parse_shape, &result->shapes, error);
    case CAUSAL: return parse_alignment(value, result, error);
    case NO_CAUSAL: return add_value(&result->masks, 0, error);
    case BLOCK_SIZE: return add_block_size(value, &result->overrides, error);
    case SET: return add_overrides(value, &result->overrides, error);
    case JOBS: return parse_count(value, &result->jobs, error);
    case BATCH: return parse_count(value, &result->batch, error);
    case HEADS: return parse_count(value, &result->heads, error);
    case KV_HEADS: return parse_count(value, &result->kv_heads, error);
    case SEQLEN: return parse_count(value, &result->q_length, error);
    case KV_SEQLEN: return parse_count(value, &result->kv_length, error);
    case SEED: return parse_count(value, &result->seed, error);
    case SCALE: return parse_real(value, &result->scale, error);
    case WINDOW: return parse_window(value, result->window, error);
    case CHUNK: return parse_count(value, &result->chunk, error);
    case SOFTCAP: return parse_softcap(value, &result->softcap, error);
    case DROPOUT: return parse_rate(value, &result->dropout, error);
    case BIAS: return parse_bias(value, result, error);
    case MASK_MOD: return parse_mod(value, FT_MASK_MOD, result, error);
    case SCORE_MOD: return parse_mod(value, FT_SCORE_MOD, result, error);
    case PAGE_SIZE: return parse_page_size(value, result, error);
    case SPLITS: return parse_count(value, &result->splits, error);
    case PASS: return parse_list(value, ft_parse_pass, &result->passes, error);
    case E4M3: return parse_e4m3(value, result, error);
    case BUDGET: return parse_time(value, &result->budget, error);
    case TIMEOUT: return parse_time(value, &result->timeout, error);
    case CANDIDATES: return parse_candidates(value, &result->candidates, error);
    case TUNING: return take_path(value, &result->tuning, error);
    case WORK: return take_path(value, &result->work, error);
    case OUTPUT: return take_path(value, &result->output, error);
    case LIST: return add_list(value, result, error);
    case NO_PLAIN: result->no_plain = true; break;
    case COMPILE_ONLY: result->compile_only = true; break;
    case BLOCK_DESCALES: result->block_descales = true; break;
    case QUANTIZE: result->quantize = true; break;
    case BIAS_GRADIENT: result->bias = result->bias_gradient = true; break;
    case TABLE_GRADIENTS: result->table_gradients = true; break;
    case DETERMINISTIC: result->deterministic = true; break;
    case MASK: result->mask = true; break;
    case BLOCK_MASK: result->block_mask = true; break;
    case CACHE: result->cache = true; break;
    case INVARIANT: result->invariant = true; break;
    case DRAFT_MASK: result->cache = result->draft_mask = true; break;
    case LATENT: result->cache = result->latent = true; break;
    case QV: result->cache = result->latent = result->qv = true; break;
    case APPEND: result->cache = result->append = true; break;
    case ROTARY: result->cache = result->append = result->rotary = true; break;
    case ALIBI: result->alibi = true; break;
    case SINKS: result->sinks = true; break;
    case RAGGED: result->ragged = true; break;
    case PLAN: result->plan = true; break;
    case CUBIN: result->cubin = true; break;
    case PARAMS_HEADER: result->params_header = true; break;
    case HELP: result->help = true; break;
    case OPTION_COUNT: break;
  }
  return true;
}

// A repeat may spell its value another way, so it is judged by whether it changes anything.
static bool apply_once(option_id id, const char *value, options *result, ft_error *error) {
  unsigned char before[sizeof *result];
  memcpy(before, result, sizeof before);
  if (!apply(id, value, result, error)) return FT_FAIL(error, FT_INVALID, "--%s: %s", OPTIONS[id].name, error->message);
  if ((result->named & ~CUMULATIVE & ONLY(id)) && memcmp(before, (const unsigned char *)result, sizeof before) != 0)
    return FT_FAIL(error, FT_INVALID, "--%s is given twice, with different values: keep one", OPTIONS[id].name);
  result->named |= ONLY(id);
  return true;
}

// Also finds a value in the same word, as in --jobs=4, -j4 or -j=4.
static option_id identify(const char *word, const char **attached) {
  const bool is_long = word[1] == '-';
  const size_t length = strcspn(word, "=");
  if (is_long) *attached = word[length] ? word + length + 1 : NULL;
  else *attached = word[1] && word[2] ? word + 2 + (word[2] == '=') : NULL;
  option_id id = 0;
  while (id < OPTION_COUNT &&
         !(is_long ? same_word(word + 2, length - 2, OPTIONS[id].name) : word[1] && word[1] == OPTIONS[id].letter))
    id++;
  return id;
}

// Unlike - and -1.
static bool looks_like_an_option(const char *word) {
  return word[0] == '-' && (word[1] == '-' || isalpha((unsigned char)word[1]));
}

static bool parse_option(char ***cursor, const char *name, options *result, ft_error *error) {
  const char *word = **cursor, *value = NULL;
  const option_id id = identify(word, &value);
  if (id == OPTION_COUNT || !(OPTIONS[id].commands & (int)result->command))
    return FT_FAIL(error, FT_INVALID, "%s has no option %s; see `flasht %s --help`", name, word, name);
  if (OPTIONS[id].value[0] == ' ' && !value && (!(value = *++*cursor) || looks_like_an_option(value)))
    return FT_FAIL(error, FT_INVALID, "%s needs a value:%s", word, OPTIONS[id].value);
  if (!OPTIONS[id].value[0] && value) return FT_FAIL(error, FT_INVALID, "--%s takes no value", OPTIONS[id].name);
  return apply_once(id, value ? value : "", result, error);
}

bool parse_options(command_id command, int count, char **arguments, options *result, ft_error *error) {
  *result = (options){.command = command,
                      .window = {-1, -1},
                      .candidates = INT32_MAX,
                      .budget = 600,
                      .timeout = 20,
                      .batch = command == TUNE ? FLASHT_AUTO : 2,
                      .heads = command == TUNE ? FLASHT_AUTO : 16,
                      .kv_heads = FLASHT_AUTO,
                      .q_length = command == TUNE ? FLASHT_AUTO : 4096,
                      .kv_length = FLASHT_AUTO,
                      .scale = FLASHT_AUTO_SCALE};
  for (char **cursor = arguments + 1; cursor < arguments + count; cursor++) {
    if (**cursor == '-' && (*cursor)[1]) {
      if (!parse_option(&cursor, arguments[0], result, error)) return false;
    } else if (command == INSPECT && !result->file) {
      result->file = *cursor;
    } else {
      const char *advice = command == INSPECT   ? "it takes one pack"
                           : result->list_count ? "give --list before each file"
                                                : "lists take commas";
      return FT_FAIL(error, FT_INVALID, "unexpected argument '%s' (%s); see `flasht %s --help`", *cursor, advice,
                     arguments[0]);
    }
  }
  return result->help || check_combination(result, error);
}

bool resolve_native(options *given, ft_error *error) {
  if (!has_value(&given->archs, NATIVE)) return true;
  gpu_identity gpu;
  if (!identify_gpu(&gpu, error))
    return FT_FAIL(error, error->kind, "--arch native needs a GPU; without one, name it, as in sm_90: %s",
                   error->message);
  int_list archs = given->command == PACK ? gpu.every_arch : (int_list){{gpu.arch}, 1};
  for (int i = 0; i < given->archs.count; i++)
    if (given->archs.values[i] != NATIVE && !add_value(&archs, given->archs.values[i], error)) return false;
  given->archs = archs;
  return true;
}
