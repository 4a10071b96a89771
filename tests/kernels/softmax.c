// Inputs that defeat a careless softmax, under every combination of the softmax choices.
#include <math.h>
#include <stdio.h>

#include "tests/support/kernel_test.h"

enum { ROWS = 70, KEYS = 1100, MIDDLE_KEY = 555 };

static bool is_fp16(const workload *work) { return work->problem.dtype == FLASHT_FP16; }

static void plain(workload *work) { (void)work; }
static void peaked(workload *work) { scale_values(work, FT_Q, 6); }
static void maximum_at_an_early_key(workload *work) { boost_key(work, 3, 200); }
static void maximum_at_the_last_key(workload *work) { boost_key(work, KEYS - 1, 200); }
static void one_hot_under_a_stale_maximum(workload *work) { boost_key(work, MIDDLE_KEY, is_fp16(work) ? 8 : 30); }
static void jump_past_the_range_of_fp16(workload *work) { boost_key(work, MIDDLE_KEY, 20); }
static void negative_scale(workload *work) { work->problem.scale = -0.3; }
static void zero_scale(workload *work) { work->problem.scale = 0; }
static void huge_scale(workload *work) { work->problem.scale = 1e30; }

// Growth just under the lazy threshold, with everything else far below.
static void one_hot_within_the_lazy_margin(workload *work) {
  scale_values(work, FT_Q, 0.1);
  boost_key(work, MIDDLE_KEY, 35.3);
  set_values(work, FT_K, KEYS - ROWS, 0, 30);
}

// In every row, since one that went past the end would have the whole block done again.
static void jump_to_the_end_of_float32(workload *work) {
  scale_values(work, FT_Q, 0.01);
  boost_key(work, MIDDLE_KEY, 88);
}

static void maximum_that_keeps_growing(workload *work) {
  boost_key(work, 0, 0);
  for (int key = 0; key < KEYS; key++) set_values(work, FT_K, key, 0, (KEYS - key) * 0.04);
}

static void one_row_far_below_its_neighbours(workload *work) {
  set_values(work, FT_Q, EVERY, 0, 0);
  set_values(work, FT_Q, 5, 0, 1 / work->problem.scale);
  set_values(work, FT_K, EVERY, 0, -100);
}

static void huge_logits(workload *work) {
  set_values(work, FT_Q, EVERY, EVERY, is_fp16(work) ? 1000 : 133120);
  set_values(work, FT_K, EVERY, EVERY, is_fp16(work) ? 1000 : 133120);
}

static void hugely_negative_logits(workload *work) {
  huge_logits(work);
  scale_values(work, FT_K, -1);
}

// The row sum stays in range here, and only the output overflows under a stale maximum.
static void huge_values(workload *work) {
  boost_key(work, MIDDLE_KEY, 40);
  scale_values(work, FT_V, is_fp16(work) ? 1e4 : 1e30);
}

#define INPUT(function) {#function, function}
static const struct {
  const char *name;
  void (*shape)(workload *);
} INPUTS[] = {
    INPUT(plain),
    INPUT(peaked),
    INPUT(maximum_at_an_early_key),
    INPUT(maximum_at_the_last_key),
    INPUT(one_hot_under_a_stale_maximum),
    INPUT(one_hot_within_the_lazy_margin),
    INPUT(jump_past_the_range_of_fp16),
    INPUT(jump_to_the_end_of_float32),
    INPUT(maximum_that_keeps_growing),
    INPUT(one_row_far_below_its_neighbours),
    INPUT(huge_logits),
    INPUT(hugely_negative_logits),
    INPUT(huge_values),
    INPUT(negative_scale),
    INPUT(zero_scale),
    INPUT(huge_scale),
};

static void check_nan_reaches_the_output(flasht_problem problem) {
  ft_error error;
  for (int key = MIDDLE_KEY; key < MIDDLE_KEY + 2; key++) {
    workload work = make_workload(problem, 0);
    set_values(&work, FT_K, key, 1, NAN);
    ASSERT_OK(run_workload(&work, &error));
    for (int row = 0; row < ROWS; row++) assert_true(isnan(output_at(&work, row, 0)));
    free_workload(&work);
  }
}

static void check_combination(const char *tiles, const char *maximum, const char *sum, int variant) {
  char schedule[128];
  snprintf(schedule, sizeof schedule, "%s max=%s row_sum=%s exp2_poly=%d", tiles, maximum, sum, variant / 2 % 2 * 3);
  flasht_problem problem = usual_problem(ROWS, KEYS);
  problem.dtype = variant % 2 ? FLASHT_FP16 : FLASHT_BF16;
  problem.causal = variant / 4 % 2 == variant / 2 % 2 ? FLASHT_CAUSAL_NONE : FLASHT_CAUSAL_BOTTOM_RIGHT;
  problem.heads = 1;
  problem.schedule = schedule;
  for (size_t input = 0; input < FT_COUNT(INPUTS); input++) {
    workload work = make_workload(problem, input);
    INPUTS[input].shape(&work);
    run_and_check(&work, INPUTS[input].name);
    free_workload(&work);
  }
  check_nan_reaches_the_output(problem);
}

static const char *const MAXIMA[] = {"frozen", "lazy", "running", "surrogate"};
static const char *const SUMS[] = {"ones", "vector", "mma"};

TEST(every_hopper_combination) {
  if (open_architecture() != HOPPER) skip();
  for (int index = 0; index < 4 * 3 * 3; index++)
    if (is_my_part(index)) check_combination("block_size=128x128", MAXIMA[index / 4 % 3], SUMS[index / 12], index);
}

TEST(every_blackwell_combination) {
  static const char *const TILES[] = {"family=blackwell block_size=128x128", "family=blackwell block_size=256x96"};
  if (!on_blackwell()) skip();
  for (int index = 0; index < 2 * 3 * 3; index++)
    if (is_my_part(index)) check_combination(TILES[index / 3 % 2], MAXIMA[index / 2 % 3], SUMS[index / 6], index);
}

TEST(every_ampere_combination) {
  if (on_blackwell()) skip();
  for (int index = 0; index < 4 * 4 * 2; index++)
    if (is_my_part(index))
      check_combination("family=ampere block_size=64x64 warp_rows=32", MAXIMA[index / 4 % 4], SUMS[index / 16], index);
}

int main(int count, char **arguments) {
  start_kernel_tests(count, arguments);
  require_architecture(FIRST_WITH_BF16, ANY_LATER);
  const struct CMUnitTest tests[] = {cmocka_unit_test(every_hopper_combination),
                                     cmocka_unit_test(every_blackwell_combination),
                                     cmocka_unit_test(every_ampere_combination)};
  return cmocka_run_group_tests(tests, NULL, NULL);
}
