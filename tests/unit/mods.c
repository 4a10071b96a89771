// The text of mods, and what the reference makes of it.
#include "check/mods.h"

#include <math.h>

#include "generator/kernel_list.h"
#include "tests/support/testing.h"

static const ft_mod *parsed(const char *text, ft_mod_kind kind) {
  ft_error error;
  const ft_mod *mod = ft_intern_mod(text, kind, &error);
  if (!mod) fail_msg("%s: %s", text, error.message);
  return mod;
}

static void spellings_share_one_text(void **state) {
  (void)state;
  const char *const canonical = "int32 t2; x4 = (q_idx - kv_idx); ((t2[h] < x4) & (float(x4) <= 0.5))";
  const char *const spellings[] = {canonical, "float32 t0;int32 t2;(q_idx-kv_idx>t2[h])&(q_idx-kv_idx<=.5);",
                                   "unused = b; gap = q_idx - kv_idx;\r\n int32 t2;\t(gap > t2[h]) * (5e-1 >= gap)"};
  for (size_t i = 0; i < FT_COUNT(spellings); i++) {
    const ft_mod *mod = parsed(spellings[i], FT_MASK_MOD);
    assert_string_equal(mod->text, canonical);
    assert_ptr_equal(parsed(spellings[i], FT_MASK_MOD), mod);
    assert_string_equal(ft_find_mod(mod->digest, FT_MASK_MOD)->text, canonical);
  }
}

static void operators_act_as_in_python(void **state) {
  (void)state;
  const struct {
    const char *text;
    double value;
  } cases[] = {{"1 + 2 * 3 - 4 - 1", 2},
               {"-2 ** 2", -4},
               {"2 ** -1", 0.5},
               {"-7 // 2", -4},
               {"-7 % 3", 2},
               {"7 % -3", -2},
               {"7 // 0 + 7 % 0", 0},
               {"-7.5 % 2", 0.5},
               {"1 << 2 + 1 | 1", 9},
               {"1 << 32", 0},
               {"2147483647 + 1", -0x1p31},
               {"2147483648 + 2147483648", 0x1p32},
               {"int(-2.9)", -2},
               {"~5", -6},
               {"3 != 3.0", 0},
               {"round(2.5) + ceil(0.1)", 3},
               {"where(0, 1, 2.5)", 2.5},
               {"int(-inf)", -0x1p31}};
  const flasht_mod values = {0};
  const int64_t place[FT_VARIABLE_COUNT] = {0};
  for (size_t i = 0; i < FT_COUNT(cases); i++) {
    const double found = evaluate_mod(parsed(cases[i].text, FT_SCORE_MOD), &values, place, 0).value;
    if (found != cases[i].value) fail_msg("%s is %g", cases[i].text, found);
  }
}

static void mistakes_are_named(void **state) {
  (void)state;
  const char *const cases[][2] = {{"", "expected a value, at character 1"},
                                  {"q_idx >= k_idx", "'k_idx' is not known"},
                                  {"0 < q_idx < 5", "put each in brackets"},
                                  {"(b > 0) && (h > 0)", "use a single &"},
                                  {"b > 0 and h > 0", "use a single &"},
                                  {"q_idx \xe2\x89\xa5 kv_idx", "not plain ASCII"},
                                  {"erf(b) > 0", "no function 'erf'"},
                                  {"min(b) > 0", "min takes 2 operands"},
                                  {"t0[b]", "t0 has no type"},
                                  {"bool t0; t0[b] & t0[b, h]", "2 indices here and 1 before"},
                                  {"bool t0; t0[0.5]", "an index is a float"},
                                  {"score > 0", "a mask cannot read the score"},
                                  {"i24 > 0", "'i24' is not known"},
                                  {"b + h", "not bool"},
                                  {"(f0 & 1) > 0", "takes no float"},
                                  {"b > 99999999999999999999", "does not fit 64 bits"},
                                  {"b > 0; } asm(\"trap;\"); {", "expected an operator or the end"}};
  for (size_t i = 0; i < FT_COUNT(cases); i++) {
    ft_error error;
    assert_null(ft_intern_mod(cases[i][0], FT_MASK_MOD, &error));
    if (!strstr(error.message, cases[i][1])) fail_msg("%s: %s", cases[i][0], error.message);
  }
}

static void deep_nesting_is_refused(void **state) {
  (void)state;
  static char text[FT_MOD_TEXT_BYTES];
  ft_error error;
  for (const char *opener = "(-"; *opener; opener++) {
    memset(text, *opener, sizeof text - 1);
    assert_null(ft_intern_mod(text, FT_SCORE_MOD, &error));
    assert_non_null(strstr(error.message, "nested too deeply"));
  }
}

// Its digests are checked as it is read, so a change to the canonical text fails here.
static void a_stored_list_still_opens(void **state) {
  (void)state;
  ft_error error;
  ft_kernel_list list = {0};
  if (!ft_read_kernel_list("tests/packs/version-1-mods.txt", &list, &error)) fail_msg("%s", error.message);
  assert_int_equal(list.count, 1);
  for (ft_mod_kind kind = 0; kind < FT_MOD_KINDS; kind++) assert_non_null(ft_find_mod(list.at[0].key.mods[kind], kind));
  free(list.at);
}

int main(void) {
  const struct CMUnitTest tests[] = {cmocka_unit_test(spellings_share_one_text),
                                     cmocka_unit_test(operators_act_as_in_python), cmocka_unit_test(mistakes_are_named),
                                     cmocka_unit_test(deep_nesting_is_refused),
                                     cmocka_unit_test(a_stored_list_still_opens)};
  return cmocka_run_group_tests(tests, NULL, NULL);
}
