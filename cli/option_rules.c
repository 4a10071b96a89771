#include "cli/option_rules.h"

#include <stdio.h>

#include "generator/files.h"

static bool refuse_any(const options *given, option_set unwanted, const char *reason, ft_error *error) {
  for (int id = 0; id < OPTION_COUNT; id++)
    if (given->named & unwanted & ONLY(id))
      return FT_FAIL(error, FT_INVALID, "--%s would have no effect: %s", OPTIONS[id].name, reason);
  return true;
}

static bool check_single_kernel(const options *given, ft_error *error) {
  const struct {
    const int_list *list;
    option_id id;
  } lists[] = {{&given->archs, ARCH},           {&given->dtypes, DTYPE}, {&given->head_dims, HEAD_DIM},
               {&given->value_dims, VALUE_DIM}, {&given->shapes, SHAPE}, {&given->passes, PASS}};
  for (size_t i = 0; i < FT_COUNT(lists); i++)
    if (lists[i].list->count > 1)
      return FT_FAIL(error, FT_INVALID, "--%s has several values, which only `flasht pack` and `tune` take",
                     OPTIONS[lists[i].id].name);
  return given->masks.count <= 1 ||
         FT_FAIL(error, FT_INVALID, "only `flasht pack` and `tune` take both --causal and --no-causal");
}

static bool check_standard_input(const options *given, ft_error *error) {
  int readers = given->tuning && ft_is_dash(given->tuning);
  for (int i = 0; i < given->list_count; i++) readers += ft_is_dash(given->lists[i]);
  return readers <= 1 || FT_FAIL(error, FT_INVALID, "standard input can be read only once, and - names it twice");
}

static bool has_float_tables(const options *given) {
  ft_error ignored;
  const ft_mod *mod =
      given->mods[FT_SCORE_MOD] ? ft_intern_mod(given->mods[FT_SCORE_MOD], FT_SCORE_MOD, &ignored) : NULL;
  bool any = false;
  for (int i = 0; mod && i < FT_MOD_TABLES; i++) any |= ft_is_float_table(mod, i);
  return any;
}

bool check_combination(const options *given, ft_error *error) {
  const bool forward = !given->passes.count || has_value(&given->passes, FT_FORWARD);
  const bool backward = has_value(&given->passes, FT_BACKWARD);
  const bool some_e4m3 = has_value(&given->dtypes, FT_E4M3);
  const bool only_e4m3 = (some_e4m3 && given->dtypes.count == 1) || given->quantize;
  const bool runs_a_problem = given->command == RUN || given->command == TUNE;
  const struct {
    bool applies;
    option_set unwanted;
    const char *reason;
  } rules[] = {
      {given->list_count > 0, FROM_TO(HEAD_DIM, SET),
       "--list names the kernels, and only --arch can change them; edit the file instead"},
      {given->params_header, ~(ONLY(PARAMS_HEADER) | ONLY(OUTPUT)), "every kernel has the same --params-header"},
      {given->plan, ONLY(CUBIN), "--plan compiles nothing"},
      {!forward && !backward, FROM_TO(E4M3, TUNING) & ~ONLY(PASS),
       "a merge depends only on --arch, --dtype and the dimension"},
      {!backward, ONLY(BIAS_GRADIENT) | ONLY(TABLE_GRADIENTS) | ONLY(DETERMINISTIC), "it is for --pass backward"},
      {!has_float_tables(given), ONLY(TABLE_GRADIENTS), "it needs a --score-mod with a table of floats"},
      {!forward && !has_value(&given->shapes, FT_SHAPE_LONG), ONLY(SHAPE), "only the forward pass has shape classes"},
      {!forward && given->splits > 1, ONLY(SPLITS), "only the forward pass splits its keys"},
      {!forward, ONLY(INVARIANT), "only the forward pass is invariant"},
      {given->draft_mask, ONLY(MASK), "--draft-mask takes its place"},
      {given->dropout > 0 && given->splits > 1, ONLY(SPLITS), "keys are not split under --dropout"},
      {!some_e4m3 && !given->e4m3 && !given->e4m3_kv && !given->quantize, ONLY(BLOCK_DESCALES),
       "descales need --dtype e4m3 or --e4m3"},
      {given->e4m3_kv && only_e4m3, ONLY(E4M3), "--dtype e4m3 and --quantize take q too, and not only kv"},
      {runs_a_problem && has_value(&given->masks, 1) && given->window[1] > 0, ONLY(WINDOW),
       "--causal hides all that is on its right; drop one of the two"},
  };
  for (size_t i = 0; i < FT_COUNT(rules); i++)
    if (rules[i].applies && !refuse_any(given, rules[i].unwanted, rules[i].reason, error)) return false;
  return check_standard_input(given, error) &&
         (given->command == PACK || given->command == TUNE || check_single_kernel(given, error));
}

static void mention(option_set unused, option_id cause) {
  for (int id = 0; id < OPTION_COUNT; id++)
    if (unused & ONLY(id))
      fprintf(stderr, "flasht: --%s is not used under --%s\n", OPTIONS[id].name, OPTIONS[cause].name);
}

void mention_unused(const options *given) {
  if (given->plan) {
    const option_set of_the_work = FROM_TO(JOBS, TIMEOUT) | ONLY(WORK) | ONLY(COMPILE_ONLY) | ONLY(SEED);
    mention(given->named & (of_the_work | (given->command == EMIT ? 0 : ONLY(OUTPUT))), PLAN);
  } else if (given->compile_only) {
    mention(given->named & (ONLY(TIMEOUT) | FROM_TO(BATCH, KV_HEADS) | (given->work ? ONLY(OUTPUT) : 0)), COMPILE_ONLY);
  }
}
