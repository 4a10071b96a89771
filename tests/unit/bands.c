// Masks that are bands: which ones are found, and that the diagonals keep just what the mod would.
#include "check/mods.h"
#include "check/scores.h"
#include "runtime/band.h"
#include "runtime/mods.h"
#include "runtime/problem.h"
#include "tests/support/kernel_test.h"

enum { ROWS = 9, KEYS = 13 };

static const char *const BANDS[] = {"kv_idx <= q_idx",
                                    "q_idx > kv_idx",
                                    "q_idx - kv_idx < i0",
                                    "(kv_idx <= q_idx) & (q_idx - kv_idx < i0)",
                                    "(kv_idx > q_idx - i0) & (kv_idx + i1 <= q_idx + 2)",
                                    "abs(q_idx - kv_idx) <= i0",
                                    "i0 > abs(kv_idx + i1 - position)",
                                    "-kv_idx >= q_length - kv_length - q_idx",
                                    "(kv_idx <= q_idx + i0) & (kv_idx < position + i1) & (abs(i0) < q_idx - kv_idx)"};

static flasht_problem masked_by(const char *text) {
  flasht_problem problem = usual_problem(ROWS, KEYS);
  problem.mask_mod.text = text;
  return problem;
}

static bool is_left_out(const flasht_problem *problem) {
  const bool left_out = !ft_is_set(ft_key_of(problem, 90).mods[FT_MASK_MOD]);
  assert_int_equal(ft_band_of_mod(problem).is_band, left_out);
  return left_out;
}

static void compare_with_the_mod(flasht_problem given) {
  ft_error error;
  flasht_problem problem;
  ASSERT_OK(ft_resolve_problem(&given, &problem, &error));
  assert_true(is_left_out(&problem));
  const ft_band band = ft_band_of(&problem);
  const ft_key key = ft_key_of(&problem, 90);
  assert_true(key.causal == band.has_high && key.features[FT_WINDOW] == band.has_low);
  for (int64_t row = 0; row < ROWS; row++)
    for (int64_t column = 0; column < KEYS; column++) {
      const key_range range = keys_seen(&problem, row);
      const score_place place = {0, 0, row, column};
      const bool kept = column >= range.first && column < range.end &&
                        apply_mod(ft_mod_of(&problem, FT_MASK_MOD), &problem.mask_mod, &problem, place, 0).value != 0;
      if (kept != ((!band.has_low || column >= row + band.low) && (!band.has_high || column <= row + band.high)))
        fail_msg("%s, at row %d and key %d", given.mask_mod.text, (int)row, (int)column);
    }
}

TEST(diagonals_keep_what_the_mod_and_the_options_do) {
  uint64_t random = 0;
  for (size_t i = 0; i < 200 * FT_COUNT(BANDS); i++) {
    flasht_problem problem = masked_by(BANDS[i % FT_COUNT(BANDS)]);
    for (int j = 0; j < 2; j++) problem.mask_mod.integers[j] = (int32_t)(next_random(&random) % 24) - 8;
    problem.causal = (int)(next_random(&random) % 3);
    if (next_random(&random) % 2) problem.window_left = (int64_t)(next_random(&random) % 9);
    if (next_random(&random) % 2)
      problem.origin.row = (int64_t)(next_random(&random) % 9),
      problem.origin.key = (int64_t)(next_random(&random) % 9);
    compare_with_the_mod(problem);
  }
}

TEST(other_masks_keep_their_own_kernels) {
  static const char *const OTHERS[] = {"(kv_idx <= q_idx) | (q_idx - kv_idx < i0)",
                                       "(kv_idx <= q_idx) & (kv_idx >= 5)",
                                       "~(kv_idx <= q_idx)",
                                       "kv_idx <= q_idx + h",
                                       "kv_idx <= q_idx + b",
                                       "kv_idx <= q_idx + q_idx",
                                       "kv_idx + q_idx < i0",
                                       "abs(q_idx - kv_idx) >= i0",
                                       "abs(q_idx - kv_idx) + 1 < i0",
                                       "abs(q_idx - i0) < kv_idx",
                                       "q_idx - kv_idx < f0",
                                       "int(kv_idx < q_idx) + kv_idx < q_idx",
                                       "int32 t0; kv_idx <= q_idx + t0[0]",
                                       "true"};
  for (size_t i = 0; i < FT_COUNT(OTHERS); i++) {
    const flasht_problem problem = masked_by(OTHERS[i]);
    if (is_left_out(&problem)) fail_msg("%s is taken for a band", OTHERS[i]);
  }
}

TEST(so_do_ragged_batches_and_caches) {
  static const int32_t OFFSETS[] = {0, ROWS};
  flasht_problem problem = with_offsets(masked_by(BANDS[0]), 1, OFFSETS, OFFSETS);
  assert_false(is_left_out(&problem));
  problem = masked_by(BANDS[0]), problem.cache_seqlens = OFFSETS;
  assert_false(is_left_out(&problem));
}

TEST(a_sum_that_would_wrap_round_is_refused) {
  flasht_problem problem = masked_by("(q_idx - kv_idx < i1) & (kv_idx <= q_idx + i0)"), resolved;
  problem.mask_mod.integers[0] = INT32_MAX - (ROWS - 1), problem.mask_mod.integers[1] = INT32_MAX;
  compare_with_the_mod(problem);
  ft_error error;
  problem.mask_mod.integers[0]++;
  assert_false(ft_resolve_problem(&problem, &resolved, &error));
  assert_non_null(strstr(error.message, "does not fit 32 bits"));
}

int main(void) {
  const struct CMUnitTest tests[] = {cmocka_unit_test(diagonals_keep_what_the_mod_and_the_options_do),
                                     cmocka_unit_test(other_masks_keep_their_own_kernels),
                                     cmocka_unit_test(so_do_ragged_batches_and_caches),
                                     cmocka_unit_test(a_sum_that_would_wrap_round_is_refused)};
  return cmocka_run_group_tests(tests, NULL, NULL);
}
