// Mods from C, in both passes: chosen ones, and masks drawn at random.
#include "check/mods.h"

#include <math.h>
#include <stdio.h>

#include "tests/support/kernel_test.h"

static void check(flasht_problem problem, const char *mask_mod, const char *score_mod) {
  problem.mask_mod.text = mask_mod, problem.score_mod.text = score_mod;
  for (ft_mod_kind kind = 0; kind < FT_MOD_KINDS; kind++) make_up_mod(&problem, kind, ANY_VALUES);
  workload work = make_workload(problem, 1);
  run_and_check(&work, mask_mod ? mask_mod : score_mod);
  free_workload(&work);
}

static void both_passes_of_a_ragged_batch(void **state) {
  (void)state;
  static const int32_t ROWS[] = {0, 200, 200, 233}, KEYS[] = {0, 400, 410, 430};
  flasht_problem problem = with_offsets(usual_problem(200, 400), 3, ROWS, KEYS);
  problem.q_length = 200, problem.kv_length = 400, problem.kv_heads = 1, problem.softcap = 20;
  for (problem.pass = FLASHT_FORWARD; problem.pass <= FLASHT_BACKWARD; problem.pass++)
    check(problem, "int64 t1; (t1[position] - t1[kv_idx] < 2) & (kv_idx <= position + h)",
          "bfloat16 t0; min(score, 1) * f0 + t0[h, q_length - q_idx] - abs(position - kv_idx) / kv_length");
}

static void a_row_may_see_no_key(void **state) {
  (void)state;
  flasht_problem problem = usual_problem(150, 300);
  problem.causal = FLASHT_CAUSAL_BOTTOM_RIGHT;
  check(problem, "q_idx % 5 > 0", "where((kv_idx < 200) & (q_idx % 3 > 0), score, -inf)");
  check(problem, NULL, "score + log(float(kv_idx < 100)) + (q_idx - kv_idx)");  // against a frozen maximum
}

static void bounds_allow_for_integers_that_wrap_round(void **state) {
  (void)state;
  check(usual_problem(150, 300), "(q_idx + kv_idx + 1) * 9999999 < 0", NULL);
}

// With one narrow head there is room for few tiles' bits, and the main kernel computes the rest.
static void saved_bits_and_computed_ones(void **state) {
  (void)state;
  static const char *const OF_AMPERE[] = {"family=ampere block_size=64x80", "family=ampere block_m=96 slices=2"};
  for (int i = 0; i < (on_blackwell() ? 4 : 8); i++) {
    flasht_problem problem = usual_problem(300, 500);
    problem.heads = i % 2 ? 8 : 1, problem.kv_heads = 1, problem.head_dim = 32;
    problem.pass = i / 2 % 2 ? FLASHT_BACKWARD : FLASHT_FORWARD;
    if (i >= 4) problem.schedule = OF_AMPERE[i / 2 % 2];
    check(problem, "(q_idx * 3 + kv_idx * 5) % 7 < 3", NULL);
  }
}

// Far from the diagonal, a tile reads one element. The second mod's factor still varies there.
static void tables_by_distance(void **state) {
  (void)state;
  flasht_problem problem = usual_problem(300, 700);
  for (problem.pass = FLASHT_FORWARD; problem.pass <= FLASHT_BACKWARD; problem.pass++) {
    check(problem, NULL, "float32 t0; score + t0[h, min(int(log2(abs(position - kv_idx) + 1.0)), 7)]");
    check(problem, NULL, "float32 t0; gap = abs(position - kv_idx); score * (gap / 256) + t0[h, min(gap, 64)]");
  }
}

// No option can ask for these diagonals: the last two bands lie beside every key, and hold none.
static void bands_run_as_windows(void **state) {
  (void)state;
  static const int32_t ENDS[][2] = {{-200, -3}, {40, 250}, {-1000, 1000}, {7, 7}, {900, 950}, {60, -60}};
  flasht_problem problem = usual_problem(300, 400);
  problem.mask_mod.text = "(kv_idx >= q_idx + i0) & (kv_idx - q_idx <= i1)";
  for (size_t i = 0; i < 2 * FT_COUNT(ENDS); i++) {
    problem.pass = i % 2 ? FLASHT_BACKWARD : FLASHT_FORWARD;
    memcpy(problem.mask_mod.integers, ENDS[i / 2], sizeof *ENDS);
    workload work = make_workload(problem, i);
    run_and_check(&work, "a band");
    free_workload(&work);
  }
}

// It becomes the softmax's scale, unless ALiBi follows.
static void a_last_factor_may_be_any_number(void **state) {
  (void)state;
  static const float FACTORS[] = {3, -2, 0, 5000};
  flasht_problem problem = usual_problem(150, 300);
  problem.causal = FLASHT_CAUSAL_BOTTOM_RIGHT, problem.score_mod.text = "f0 * (score + sin(kv_idx) / f1)";
  problem.score_mod.floats[1] = 4;
  for (size_t i = 0; i < 2 * FT_COUNT(FACTORS); i++) {
    problem.pass = i % 2 ? FLASHT_BACKWARD : FLASHT_FORWARD, problem.score_mod.floats[0] = FACTORS[i / 2];
    workload work = make_workload(problem, i);
    run_and_check(&work, "a last factor");
    free_workload(&work);
  }
  ft_error error;
  problem.pass = FLASHT_FORWARD, problem.score_mod.floats[0] = NAN;
  workload work = make_workload(problem, 0);
  ASSERT_OK(run_workload(&work, &error));
  assert_true(isnan(output_at(&work, 100, 0)));
  free_workload(&work);
  check(problem, NULL, "tanh(score / i1) * i0");
  problem.alibi_slopes = ANY_VALUES;
  check(problem, NULL, "tanh(score) * 2.5");
}

static const char *pick(uint64_t *state, const char *const *choices, size_t count) {
  return choices[next_random(state) % count];
}

// Each letter stands for an operand: I for an integer, and B for a boolean.
static void draw(FILE *text, char kind, int depth, uint64_t *state) {
  static const char *const LEAVES[] = {"q_idx", "kv_idx", "(q_idx - kv_idx)", "(kv_idx - 300)", "(q_idx + kv_idx)",
                                       "i0",    "37"};
  static const char *const INTEGERS[] = {"(I + I)",
                                         "(I - I)",
                                         "(I * I // 200)",
                                         "(I // 150 * 150)",
                                         "(I % 310)",
                                         "abs(I)",
                                         "min(I, I)",
                                         "max(I, I)",
                                         "-I",
                                         "where(B, I, I)",
                                         "(t0[I] * 70)",
                                         "int(I / 1.5)",
                                         "(I * 9999999 >> 23)",
                                         "int(sqrt(I * 300.0))",
                                         "(I ^ I)"};
  static const char *const BOOLEANS[] = {
      "(I < I)", "(I <= I)", "(I // 256 == I // 256)", "(sqrt(I) < I / 20)", "(B & B)", "(B | B)", "~B", "(B ^ B)"};
  const char *form = kind == 'B' ? pick(state, BOOLEANS, depth > 1 ? FT_COUNT(BOOLEANS) : 4)
                     : depth > 0 ? pick(state, INTEGERS, FT_COUNT(INTEGERS))
                                 : pick(state, LEAVES, FT_COUNT(LEAVES));
  for (; *form; form++)
    if (*form == 'I' || *form == 'B') draw(text, *form, depth - 1, state);
    else fputc(*form, text);
}

// One kernel holds several, and each head takes another.
static void bounds_lose_no_tile(void **state) {
  (void)state;
  enum { KERNELS = 4, HEADS = 6 };
  const char *seed = getenv("FLASHT_TEST_SEED");
  uint64_t random = seed ? strtoull(seed, NULL, 10) : 0;
  for (int i = 0; i < KERNELS; i++) {
    char source[FT_MOD_TEXT_BYTES];
    FILE *text = fmemopen(source, sizeof source, "w");
    fputs("int32 t0; false", text);
    for (int head = 0; head < HEADS; head++)
      fprintf(text, " | (h == %d) & ", head), draw(text, 'B', 2 + head % 2, &random);
    fclose(text);
    flasht_problem problem = usual_problem(400, 600);
    problem.heads = HEADS, problem.head_dim = 16;
    check(problem, source, NULL);
  }
}

static void mistakes_are_refused(void **state) {
  (void)state;
  flasht_problem problem = usual_problem(1, 1);
  problem.mask_mod.text = "bool t3; t3[b, h]";
  problem.mask_mod.tables[3].sizes[0] = 1;
  assert_int_equal(flasht_supported(&problem), FLASHT_ERROR_INVALID);
  assert_non_null(strstr(flasht_last_error(), "mask_mod.tables[3].sizes[1] is 0"));
  problem.mask_mod.text = "kv_idx < 5", problem.kv_length = (1 << 24) + 1;
  assert_int_equal(flasht_supported(&problem), FLASHT_ERROR_UNSUPPORTED);
  assert_non_null(strstr(flasht_last_error(), "at most 2^24 keys"));
  problem.mask_mod.text = NULL, problem.kv_length = 1;
  workload work = make_workload(problem, 0);
  problem = work.problem;
  problem.score_mod = (flasht_mod){.text = "float32 t0; t0[h]", .tables = {{NULL, {1}}}};
  assert_int_equal(flasht_forward(&problem, NULL, 0, NULL), FLASHT_ERROR_INVALID);
  assert_non_null(strstr(flasht_last_error(), "score_mod.tables[0].data is NULL"));
  free_workload(&work);
}

int main(int count, char **arguments) {
  start_kernel_tests(count, arguments);
  require_architecture(FIRST_WITH_BF16, ANY_LATER);
  const struct CMUnitTest tests[] = {cmocka_unit_test(both_passes_of_a_ragged_batch),
                                     cmocka_unit_test(a_row_may_see_no_key),
                                     cmocka_unit_test(bounds_allow_for_integers_that_wrap_round),
                                     cmocka_unit_test(saved_bits_and_computed_ones),
                                     cmocka_unit_test(tables_by_distance),
                                     cmocka_unit_test(bands_run_as_windows),
                                     cmocka_unit_test(a_last_factor_may_be_any_number),
                                     cmocka_unit_test(bounds_lose_no_tile),
                                     cmocka_unit_test(mistakes_are_refused)};
  return cmocka_run_group_tests(tests, NULL, NULL);
}
