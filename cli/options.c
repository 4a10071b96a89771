#include "cli/options.h"

#include <ctype.h>
#include <errno.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <strings.h>

#include "runtime/flasht.h"

typedef enum {
  ARCH,
  HEAD_DIM,
  VALUE_DIM,
  DTYPE,
  E4M3,
  BLOCK_DESCALES,
  QUANTIZE,
  CAUSAL,
  NO_CAUSAL,
  WINDOW,
  CHUNK,
  SOFTCAP,
  ALIBI,
  SINKS,
  RAGGED,
  DROPOUT,
  MASK,
  BLOCK_MASK,
  BIAS,
  CACHE,
  PAGE_SIZE,
  APPEND,
  ROTARY,
  SPLITS,
  PASS,
  BIAS_GRADIENT,
  DETERMINISTIC,
  SHAPE,
  BLOCK_SIZE,
  SET,
  TUNING,
  PLAN,
  CUBIN,
  PARAMS_HEADER,
  LIST,
  OUTPUT,
  JOBS,
  NO_PLAIN,
  BUDGET,
  TIMEOUT,
  CANDIDATES,
  WORK,
  COMPILE_ONLY,
  BATCH,
  HEADS,
  KV_HEADS,
  SEQLEN,
  KV_SEQLEN,
  SCALE,
  SEED,
  HELP,
  OPTION_COUNT,
} option_id;

enum { MANY = PACK | TUNE, KERNEL = EMIT | MANY | RUN, SIZED = RUN | TUNE, EVERY = KERNEL | INSPECT | DOCTOR };

static const struct {
  const char *name, *value;  // a value in brackets is optional
  int commands;
  char letter;
  const char *help;
} OPTIONS[OPTION_COUNT] = {
    [ARCH] = {"arch", " ARCH", KERNEL, 0, "such as sm_90 (the default)"},
    [HEAD_DIM] = {"head-dim", " N", KERNEL, 0, "a multiple of 8 up to 576 (default 128)"},
    [VALUE_DIM] = {"value-dim", " N", KERNEL, 0, "V's head dimension, if it differs: up to 512"},
    [DTYPE] = {"dtype", " TYPE", KERNEL, 0, "fp16, bf16 (the default), or e4m3 with a bf16 output"},
    [E4M3] = {"e4m3", "[=kv]", KERNEL, 0, "q, k and v, or k and v alone, are e4m3, and the rest is of --dtype"},
    [BLOCK_DESCALES] = {"block-descales", "", KERNEL, 0, "e4m3 descales for each 128 rows, and not only for each head"},
    [QUANTIZE] = {"quantize", "", KERNEL, 0, "turn 16-bit q, k and v into e4m3 first"},
    [CAUSAL] = {"causal", "[=ALIGNMENT]", KERNEL, 0, "causal mask: bottom-right (the default) or top-left"},
    [NO_CAUSAL] = {"no-causal", "", KERNEL, 0, "no mask"},
    [WINDOW] = {"window", " LEFT[,RIGHT]", KERNEL, 0, "keys kept on each side of a row's own; -1 is unbounded"},
    [CHUNK] = {"chunk", " N", KERNEL, 0, "a row sees only its own chunk of N keys"},
    [SOFTCAP] = {"softcap", " X", KERNEL, 0, "cap scores at X with tanh"},
    [ALIBI] = {"alibi", "", KERNEL, 0, "a bias by distance, with a slope for each head"},
    [SINKS] = {"sinks", "", KERNEL, 0, "a sink logit for each head"},
    [RAGGED] = {"ragged", "", KERNEL, 0, "sequences of their own lengths; `run` spreads them evenly up to --seqlen"},
    [DROPOUT] = {"dropout", " RATE", KERNEL, 0, "drop this share of the weights"},
    [MASK] = {"mask", "", KERNEL, 0, "a boolean for each score"},
    [BLOCK_MASK] = {"block-mask", "", KERNEL, 0, "a boolean for each block of scores"},
    [BIAS] = {"bias", "[=fp32]", KERNEL, 0, "a number added to each score, of the inputs' dtype or float32"},
    [CACHE] = {"cache", "", KERNEL, 0, "K and V are a cache, with its lengths on the device"},
    [PAGE_SIZE] = {"page-size", " N", KERNEL, 0, "a cache in pages of N keys"},
    [APPEND] = {"append", "", RUN, 0, "a cache whose last keys, one for each query, are new"},
    [ROTARY] = {"rotary", "", RUN, 0, "append, and turn the new keys and the queries"},
    [SPLITS] = {"splits", " N", RUN, 0, "blocks that share a sequence's keys (default: as fills the GPU)"},
    [PASS] = {"pass", " PASS", KERNEL, 0, "forward (the default), backward or merge"},
    [BIAS_GRADIENT] = {"bias-gradient", "", KERNEL, 0, "a bias, and its gradient in the backward pass"},
    [DETERMINISTIC] = {"deterministic", "", KERNEL, 0, "a backward pass that repeats bit for bit"},
    [SHAPE] = {"shape", " CLASS", EMIT | MANY, 0, "the lengths to schedule for: long, short or decode"},
    [BLOCK_SIZE] = {"block-size", " ROWSxKEYS", KERNEL, 0, "tile sizes, such as 128x64"},
    [SET] = {"set", " NAME=VALUE", KERNEL, 0, "override a schedule field; `flasht emit --plan` lists them"},
    [TUNING] = {"tuning", " TABLE", KERNEL | DOCTOR, 0, "follow this tuning table, as FLASHT_TUNING does"},
    [PLAN] = {"plan", "", KERNEL, 0, "only print the schedule with its budgets, or the candidates for tuning"},
    [CUBIN] = {"cubin", "", EMIT, 0, "compile it, and write the machine code to -o FILE"},
    [PARAMS_HEADER] = {"params-header", "", EMIT, 0, "print the C header of the kernel parameters"},
    [LIST] = {"list", " FILE", MANY, 0, "take the kernels that it names; --arch moves them to other GPUs"},
    [OUTPUT] = {"output", " FILE", EMIT | MANY, 'o', "where to write"},
    [JOBS] = {"jobs", " N", MANY, 'j', "compilers to run at once (default: one for each core)"},
    [NO_PLAIN] = {"no-plain", "", PACK, 0, "leave out the kernels that FLASHT_PLAIN=1 rolls back to"},
    [BUDGET] = {"budget", " TIME", TUNE, 0, "stop after 90s, 10m (the default) or 2h; the same command resumes"},
    [TIMEOUT] = {"timeout", " TIME", TUNE, 0, "after which a kernel counts as hung (default 20s)"},
    [CANDIDATES] = {"candidates", " N", TUNE, 0, "try only the first N of each key's, at least 3"},
    [WORK] = {"work", " DIRECTORY", TUNE, 0, "for compiled candidates and results so far (default: TABLE.work)"},
    [COMPILE_ONLY] = {"compile-only", "", TUNE, 0, "fill the work directory, for a machine with the GPU to measure"},
    [BATCH] = {"batch", " N", SIZED, 0, "(default for `run`: 2)"},
    [HEADS] = {"heads", " N", SIZED, 0, "query heads (default for `run`: 16)"},
    [KV_HEADS] = {"kv-heads", " N", SIZED, 0, "key and value heads (default: as many)"},
    [SEQLEN] = {"seqlen", " N", SIZED, 0, "query length, such as 4096 or 4k (the default for `run`)"},
    [KV_SEQLEN] = {"kv-seqlen", " N", SIZED, 0, "key length (default: the same)"},
    [SCALE] = {"scale", " X", RUN, 0, "(default: 1 / sqrt(head dimension))"},
    [SEED] = {"seed", " N", RUN, 0, "of the random inputs (default 0)"},
    [HELP] = {"help", "", EVERY, 'h', "print this"},
};

void print_options(command_id command) {
  for (int id = 0; id < OPTION_COUNT; id++) {
    if (!(OPTIONS[id].commands & (int)command)) continue;
    char letter[8] = "", usage[64];
    if (OPTIONS[id].letter) snprintf(letter, sizeof letter, "-%c, ", OPTIONS[id].letter);
    snprintf(usage, sizeof usage, "%s--%s%s", letter, OPTIONS[id].name, OPTIONS[id].value);
    printf("  %-24s %s\n", usage, OPTIONS[id].help);
  }
}

static bool parse_count(const char *text, int64_t *count, ft_error *error) {
  char *end = NULL;
  errno = 0;
  *count = isdigit((unsigned char)*text) ? strtoll(text, &end, 10) : 0;
  const bool thousands = end && tolower((unsigned char)*end) == 'k';
  if (!end || end[thousands] != '\0') return FT_FAIL(error, FT_INVALID, "'%s' is not a whole number", text);
  if (errno || *count > (thousands ? INT32_MAX / 1024 : INT32_MAX))
    return FT_FAIL(error, FT_INVALID, "%s is too large", text);
  if (thousands) *count *= 1024;
  return true;
}

static bool parse_dimension(const char *text, int *dimension, ft_error *error) {
  int64_t count = 0;
  const bool ok = parse_count(text, &count, error);
  *dimension = (int)count;
  return ok;
}

static bool parse_real(const char *text, double *value, ft_error *error) {
  char *end = NULL;
  *value = strtod(text, &end);
  return (end != text && *end == '\0') || FT_FAIL(error, FT_INVALID, "'%s' is not a number", text);
}

static bool parse_time(const char *text, double *seconds, ft_error *error) {
  static const struct {
    const char *name;
    double seconds;
  } UNITS[] = {{"", 1}, {"s", 1}, {"m", 60}, {"min", 60}, {"h", 3600}};
  char *unit = NULL;
  const double count = strtod(text, &unit);
  for (size_t i = 0; count > 0 && i < FT_COUNT(UNITS); i++) {
    *seconds = count * UNITS[i].seconds;
    if (strcasecmp(unit + strspn(unit, " "), UNITS[i].name) == 0) return true;
  }
  return FT_FAIL(error, FT_INVALID, "'%s' is not a time, such as 90s, 10m or 2h", text);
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
  for (size_t i = 0; i < FT_COUNT(SPELLINGS); i++) result->float_bias |= strcasecmp(text, SPELLINGS[i]) == 0;
  return !*text || result->float_bias ||
         FT_FAIL(error, FT_INVALID, "'%s' is not fp32; --bias alone takes the inputs' dtype", text);
}

static bool parse_e4m3(const char *text, options *result, ft_error *error) {
  *(*text ? &result->e4m3_kv : &result->e4m3) = true;
  return !*text || strcasecmp(text, "kv") == 0 ||
         FT_FAIL(error, FT_INVALID, "'%s' is not kv; --e4m3 alone takes q too", text);
}

static bool parse_window(const char *text, int64_t sides[2], ft_error *error) {
  char side[2][32] = {"", "-1"}, extra = 0;
  const int count = sscanf(text, " %31[^, ] , %31[^, ] %c", side[0], side[1], &extra);
  if (count < 1 || count > 2 || (count == 1 && text[strcspn(text, ", ")] != '\0'))
    return FT_FAIL(error, FT_INVALID, "'%s' is not LEFT or LEFT,RIGHT", text);
  for (int i = 0; i < 2; i++) {
    sides[i] = -1;
    if (strcmp(side[i], "-1") != 0 && !parse_count(side[i], &sides[i], error)) return false;
  }
  return true;
}

static bool add_value(int_list *list, int value, ft_error *error) {
  for (int i = 0; i < list->count; i++)
    if (list->values[i] == value) return true;
  if ((size_t)list->count == FT_COUNT(list->values)) return FT_FAIL(error, FT_INVALID, "the list is too long");
  list->values[list->count++] = value;
  return true;
}

static bool parse_list(const char *text, bool (*parse)(const char *, int *, ft_error *), int_list *list,
                       ft_error *error) {
  static const char SEPARATORS[] = ",; \t\r\n";
  if (!text[strspn(text, SEPARATORS)]) return FT_FAIL(error, FT_INVALID, "the value is empty");
  while (*(text += strspn(text, SEPARATORS))) {
    const size_t length = strcspn(text, SEPARATORS);
    char item[64];
    snprintf(item, sizeof item, "%.*s", (int)length, text);
    int value = 0;
    if (!parse(item, &value, error) || !add_value(list, value, error)) return false;
    text += length;
  }
  return true;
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

static bool add_overrides(const char *prefix, const char *text, ft_overrides *overrides, ft_error *error) {
  char joined[2 * sizeof overrides->text];
  snprintf(joined, sizeof joined, "%s,%s%s", overrides->text, prefix, text);
  return ft_parse_overrides(joined, overrides, error);
}

static bool apply(option_id id, const char *value, options *result, ft_error *error) {
  switch (id) {
    case ARCH: return parse_list(value, ft_parse_arch, &result->archs, error);
    case HEAD_DIM: return parse_list(value, parse_dimension, &result->head_dims, error);
    case VALUE_DIM: return parse_list(value, parse_dimension, &result->value_dims, error);
    case DTYPE: return parse_list(value, ft_parse_dtype, &result->dtypes, error);
    case SHAPE: return parse_list(value, ft_parse_shape, &result->shapes, error);
    case CAUSAL: return parse_alignment(value, result, error);
    case NO_CAUSAL: return add_value(&result->masks, 0, error);
    case BLOCK_SIZE: return add_overrides("block_size=", value, &result->overrides, error);
    case SET: return add_overrides("", value, &result->overrides, error);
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
    case PAGE_SIZE: return parse_page_size(value, result, error);
    case SPLITS: return parse_count(value, &result->splits, error);
    case PASS: return parse_list(value, ft_parse_pass, &result->passes, error);
    case E4M3: return parse_e4m3(value, result, error);
    case BUDGET: return parse_time(value, &result->budget, error);
    case TIMEOUT: return parse_time(value, &result->timeout, error);
    case CANDIDATES: return parse_candidates(value, &result->candidates, error);
    case TUNING: result->tuning = value; break;
    case WORK: result->work = value; break;
    case NO_PLAIN: result->no_plain = true; break;
    case COMPILE_ONLY: result->compile_only = true; break;
    case BLOCK_DESCALES: result->block_descales = true; break;
    case QUANTIZE: result->quantize = true; break;
    case BIAS_GRADIENT: result->bias = result->bias_gradient = true; break;
    case DETERMINISTIC: result->deterministic = true; break;
    case MASK: result->mask = true; break;
    case BLOCK_MASK: result->block_mask = true; break;
    case CACHE: result->cache = true; break;
    case APPEND: result->cache = result->append = true; break;
    case ROTARY: result->cache = result->append = result->rotary = true; break;
    case ALIBI: result->alibi = true; break;
    case SINKS: result->sinks = true; break;
    case RAGGED: result->ragged = true; break;
    case LIST: result->list = value; break;
    case OUTPUT: result->output = value; break;
    case PLAN: result->plan = true; break;
    case CUBIN: result->cubin = true; break;
    case PARAMS_HEADER: result->params_header = true; break;
    case HELP: result->help = true; break;
    case OPTION_COUNT: break;
  }
  return true;
}

// Also finds a value in the same word, as in --jobs=4 or -j4.
static option_id identify(const char *word, const char **attached) {
  const bool is_long = word[1] == '-';
  const size_t length = strcspn(word, "=");
  if (is_long) *attached = word[length] ? word + length + 1 : NULL;
  else *attached = word[1] && word[2] ? word + 2 : NULL;
  option_id id = 0;
  while (id < OPTION_COUNT &&
         !(is_long ? same_word(word + 2, length - 2, OPTIONS[id].name) : word[1] && word[1] == OPTIONS[id].letter))
    id++;
  return id;
}

static bool parse_option(command_id command, char ***cursor, const char *name, options *result, ft_error *error) {
  const char *word = **cursor, *value = NULL;
  const option_id id = identify(word, &value);
  if (id == OPTION_COUNT || !(OPTIONS[id].commands & (int)command))
    return FT_FAIL(error, FT_INVALID, "%s has no option %s; see `flasht %s --help`", name, word, name);
  if (OPTIONS[id].value[0] == ' ' && !value && !(value = *++*cursor))
    return FT_FAIL(error, FT_INVALID, "%s needs a value:%s", word, OPTIONS[id].value);
  if (!OPTIONS[id].value[0] && value) return FT_FAIL(error, FT_INVALID, "--%s takes no value", OPTIONS[id].name);
  if (id > ARCH && id <= SET) result->describes_a_kernel = true;
  return apply(id, value ? value : "", result, error) ||
         FT_FAIL(error, FT_INVALID, "--%s: %s", OPTIONS[id].name, error->message);
}

static bool check_single_kernel(const options *given, ft_error *error) {
  const struct {
    const int_list *list;
    option_id id;
  } lists[] = {{&given->archs, ARCH},           {&given->dtypes, DTYPE}, {&given->head_dims, HEAD_DIM},
               {&given->value_dims, VALUE_DIM}, {&given->masks, CAUSAL}, {&given->shapes, SHAPE},
               {&given->passes, PASS}};
  for (size_t i = 0; i < FT_COUNT(lists); i++)
    if (lists[i].list->count > 1)
      return FT_FAIL(error, FT_INVALID, "--%s has several values, which only `flasht pack` and `tune` take",
                     OPTIONS[lists[i].id].name);
  return true;
}

bool parse_options(command_id command, int count, char **arguments, options *result, ft_error *error) {
  *result = (options){.window = {-1, -1},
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
    if (**cursor == '-') {
      if (!parse_option(command, &cursor, arguments[0], result, error)) return false;
    } else if (command == INSPECT && !result->file) {
      result->file = *cursor;
    } else {
      return FT_FAIL(error, FT_INVALID, "unexpected argument '%s' (lists take commas); see `flasht %s --help`", *cursor,
                     arguments[0]);
    }
  }
  if (result->list && result->describes_a_kernel)
    return FT_FAIL(error, FT_INVALID,
                   "--list names the kernels, and only --arch can change them: edit the file instead");
  return (command & (int)MANY) || check_single_kernel(result, error);
}

static int first_or(const int_list *list, int fallback) { return list->count ? list->values[0] : fallback; }

ft_key first_key(const options *given) {
  const int head_dim = first_or(&given->head_dims, 128);
  return (ft_key){.arch = first_or(&given->archs, 90),
                  .pass = first_or(&given->passes, FT_FORWARD),
                  .dtype = first_or(&given->dtypes, FT_BF16),
                  .head_dim = head_dim,
                  .value_dim = first_or(&given->value_dims, head_dim),
                  .causal = first_or(&given->masks, 0) || given->window[1] >= 0,
                  .features = {[FT_WINDOW] = given->window[0] >= 0,
                               [FT_CHUNK] = given->chunk > 0,
                               [FT_SOFTCAP] = given->softcap > 0,
                               [FT_ALIBI] = given->alibi,
                               [FT_SINKS] = given->sinks,
                               [FT_RAGGED] = given->ragged,
                               [FT_CACHE] = given->cache,
                               [FT_PAGED] = given->page_size > 0,
                               [FT_DROPOUT] = given->dropout > 0,
                               [FT_MASKED] = given->mask,
                               [FT_BLOCK_MASKED] = given->block_mask,
                               [FT_BIASED] = given->bias,
                               [FT_FLOAT_BIAS] = given->float_bias,
                               [FT_BIAS_GRADIENT] = given->bias_gradient,
                               [FT_DETERMINISTIC] = given->deterministic,
                               [FT_ALL_E4M3] = given->e4m3,
                               [FT_KV_E4M3] = given->e4m3_kv,
                               [FT_BLOCK_DESCALES] = given->block_descales,
                               [FT_QUANTIZE] = given->quantize},
                  .shape = first_or(&given->shapes, FT_SHAPE_LONG)};
}
