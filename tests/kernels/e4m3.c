// FP8: e4m3 inputs, an e4m3 cache under 16-bit queries, and the quantizer.
#include <math.h>
#include <stdio.h>

#include "tests/support/random_problem.h"

static flasht_problem e4m3_problem(int64_t q_length, int64_t kv_length, int64_t head_dim) {
  flasht_problem problem = usual_problem(q_length, kv_length);
  problem.dtype = FLASHT_E4M3;
  problem.heads = 1;
  problem.head_dim = head_dim;
  return problem;
}

static double rms_error_of(workload *work) {
  ft_error error;
  accuracy found;
  ASSERT_OK(run_workload(work, &error));
  ASSERT_OK(check_accuracy(work, 2e9, &found, &error));
  return found.rms_error;
}

TEST(a_stale_maximum_does_not_saturate_the_weights) {
  static const char *const SCHEDULES[] = {"max=running", "max=lazy", "max=frozen"};
  static const double SCORES[] = {2.5, 5};
  if (!is_my_part(0)) return;
  for (size_t i = 0; i < 4 * FT_COUNT(SCHEDULES); i++) {
    flasht_problem problem = e4m3_problem(1, 256, 64);
    problem.scale = 1;
    problem.splits = 1;
    problem.schedule = usual_schedule_and(SCHEDULES[i / 4]);
    const double score = SCORES[i / 2 % 2];
    workload work = make_workload(problem, 0);
    for (ft_tensor_id id = FT_Q; id <= FT_V; id++) set_values(&work, id, EVERY, EVERY, 0);
    set_values(&work, FT_Q, EVERY, 0, 1);
    for (int64_t key = i % 2 ? 128 : 0; key < (i % 2 ? 256 : 128); key++) {
      set_values(&work, FT_K, key, 0, score);
      set_values(&work, FT_V, key, EVERY, 1);
    }
    run_and_check(&work, "half the keys score higher");
    assert_true(fabs(output_at(&work, 0, 0) - 1 / (1 + exp(-score))) < 0.008);
    free_workload(&work);
  }
}

// Keys that score 11 below the top weigh 2^-16 of it. Only they have values here, so all of them count.
TEST(small_weights_behind_strong_keys_are_kept) {
  enum { KEYS = 2048 };
  static const char *const SCHEDULES[] = {"", "max=lazy", "max=running"};
  static const struct {
    int first, count, score, window;
  } STRONG[] = {{KEYS - 200, 1, 11, -1},
                {KEYS - 1, 1, 11, -1},
                {900, 1, 11, -1},
                {KEYS - 512, 512, 11, -1},
                {130, KEYS - 130, 11, 1970}};
  if (!is_my_part(0)) return;
  for (size_t i = 0; i < FT_COUNT(STRONG) + 2; i++) {
    const size_t which = i % FT_COUNT(STRONG);
    flasht_problem problem = e4m3_problem(80, KEYS, 64);
    problem.schedule = usual_schedule_and(SCHEDULES[i < FT_COUNT(STRONG) ? 0 : which + 1]);
    problem.window_left = STRONG[which].window;
    workload work = make_workload(problem, i);
    scale_values(&work, FT_Q, 0.5);
    boost_key(&work, 0, 0);
    set_values(&work, FT_V, EVERY, EVERY, 1);
    for (int key = STRONG[which].first; key < STRONG[which].first + STRONG[which].count; key++) {
      set_values(&work, FT_K, key, EVERY, 0), set_values(&work, FT_V, key, EVERY, 0);
      // Some of the keys score higher still, which makes a frozen maximum move.
      set_values(&work, FT_K, key, 0, STRONG[which].score - (STRONG[which].count > 1 && key % 300 != 0));
    }
    ft_error error;
    accuracy found;
    ASSERT_OK(run_workload(&work, &error));
    check_accuracy(&work, 2e9, &found, &error);
    if (!(found.rms_error <= 0.03)) FAIL("case %zu has an error of %g", i, found.rms_error);
    free_workload(&work);
  }
}

// A softcap, sinks and the LSE all need the scores as they were.
TEST(the_quantizer_is_as_accurate_when_keys_share_an_offset) {
  static const int32_t OFFSETS[] = {0, 1, 130, 384};
  if (!is_my_part(3)) return;
  for (int i = 0; i < 5; i++) {
    flasht_problem problem = usual_problem(i == 4 ? 8 : 384, 384);
    problem.quantize = 1;
    problem.kv_heads = 1;
    problem.softcap = i == 1 ? 50 : 0;
    problem.sinks = i >= 2 ? ANY_VALUES : NULL;
    problem.alibi_slopes = i == 2 ? ANY_VALUES : NULL;
    problem.splits = i == 4 ? 2 : 0;
    workload work = make_workload(i == 3 ? with_offsets(problem, 3, OFFSETS, OFFSETS) : problem, 0);
    for (int64_t cell = 0; cell < (int64_t)work.elements[FT_K]; cell++)
      write_number(&work, 0, work.host[FT_K], cell,
                   read_number(&work, 0, work.host[FT_K], cell) + 14 * sin((double)(cell % 64)));
    assert_true(rms_error_of(&work) <= 0.06);
    free_workload(&work);
  }
}

TEST(a_negative_descale_is_applied) {
  if (!is_my_part(2)) return;
  for (ft_tensor_id id = FT_Q; id <= FT_V; id++) {
    flasht_problem problem = e4m3_problem(80, 300, 64);
    problem.q_descale.data = problem.k_descale.data = problem.v_descale.data = ANY_VALUES;
    workload work = make_workload(problem, 0);
    work.descales[id][0] *= -1;
    run_and_check(&work, "negative");
    free_workload(&work);
  }
}

// A CTA's next block begins while the one before is still in its accumulators.
TEST(a_nan_row_under_a_window_spoils_no_other_block) {
  if (!is_my_part(2)) return;
  flasht_problem problem = e4m3_problem(70, 384, 64);
  problem.batch = on_emulator() ? 4 : 600;
  problem.window_left = 250;
  workload work = make_workload(problem, 0);
  ft_error error;
  ASSERT_OK(run_workload(&work, &error));
  const double before = output_at(&work, 1, 0);
  for (int64_t batch = 1; batch < problem.batch; batch++)
    *workload_row(&work, FT_Q, batch, 0, 0) = half_encode(FLASHT_BF16, NAN);
  ASSERT_OK(run_workload(&work, &error));
  assert_true(before != 0 && output_at(&work, 1, 0) == before);
  free_workload(&work);
}

TEST(the_tensor_cores_share_of_the_scores_gets_its_descales) {
  if (!is_my_part(2)) return;
  flasht_problem problem = usual_problem(80, 500);
  problem.kv_dtype = FLASHT_E4M3;
  problem.k_descale.data = problem.v_descale.data = ANY_VALUES;
  problem.schedule = "family=ampere max=frozen tensor_share=4";
  workload work = make_workload(problem, 0);
  work.descales[FT_K][0] = 0.25F;
  run_and_check(&work, "a tensor share");
  free_workload(&work);
}

// Were the sums left in the accumulators, these would be a tenth short at 16k keys, and over half at 128k.
TEST(long_rows_stay_accurate_whatever_the_mean_of_v) {
  if (!is_my_part(1)) return;
  for (int mean = 0; mean <= 8; mean += 8) {
    flasht_problem problem = e4m3_problem(on_emulator() ? 8 : 80, on_emulator() ? 16384 : 131072, 64);
    problem.splits = 1;
    workload work = make_workload(problem, 0);
    for (uint16_t *at = work.host[FT_V]; at < work.host[FT_V] + work.elements[FT_V]; at++)
      *at = half_encode(FLASHT_BF16, half_decode(FLASHT_BF16, *at) + (float)mean);
    assert_true(rms_error_of(&work) <= 0.03);
    free_workload(&work);
  }
}

TEST(a_late_large_score_rescales_what_was_promoted) {
  if (!is_my_part(1)) return;
  for (int amount = 8; amount <= 200; amount += 192) {
    workload work = make_workload(e4m3_problem(70, 2300, 128), 0);
    boost_key(&work, 3, amount);
    run_and_check(&work, "late score");
    free_workload(&work);
  }
}

TEST(windowed_decoding_of_several_tokens_from_pages) {
  static const int32_t LENGTHS[] = {1020, 1031, 1153, 1300};
  if (!is_my_part(2)) return;
  flasht_problem problem = usual_problem(8, 1312);
  problem.kv_dtype = FLASHT_E4M3;
  problem.batch = FT_COUNT(LENGTHS);
  problem.kv_heads = 1;
  problem.head_dim = 256;
  problem.causal = FLASHT_CAUSAL_BOTTOM_RIGHT;
  problem.window_left = 1023;
  problem.cache_seqlens = LENGTHS;
  problem.page_table = ANY_VALUES;
  problem.page_size = 16;
  problem.cache_entries = problem.batch * problem.kv_length / problem.page_size;
  for (int pass = 0; pass < 2; pass++, problem.q_dtype = FLASHT_E4M3) {
    workload work = make_workload(problem, 0);
    run_and_check(&work, "windowed decoding");
    free_workload(&work);
  }
}

TEST(the_quantizer_takes_dense_and_ragged_batches) {
  static const int32_t QUERIES[] = {3, 3, 140, 400}, KEYS[] = {0, 50, 178, 500};
  static const int DIMS[][2] = {{128, 64}, {48, 80}, {192, 256}};
  if (!is_my_part(3)) return;
  for (size_t i = 0; i < FT_COUNT(DIMS); i++) {
    flasht_problem problem = usual_problem(150, 300);
    problem.dtype = i % 2 ? FLASHT_FP16 : FLASHT_BF16;
    problem.batch = 2;
    problem.kv_heads = 1;
    problem.head_dim = DIMS[i][0];
    problem.value_dim = DIMS[i][1];
    problem.quantize = 1;
    workload work = make_workload(i == 1 ? with_offsets(problem, 3, QUERIES, KEYS) : problem, i);
    scale_values(&work, FT_Q, 0x1p-10);  // both far outside e4m3's own range
    scale_values(&work, FT_K, 0x1p10);
    for (int64_t key = 128; key < 256; key++) set_values(&work, FT_V, key, 0, 40);
    run_and_check(&work, "quantized");
    free_workload(&work);
  }
}

// Each key serves 2 x 100 rows, and then one fewer than it takes.
TEST(v_is_transposed_ahead_where_enough_rows_share_it) {
  static const int VALUE_DIMS[] = {48, 208, 256};
  if (on_blackwell()) skip();
  if (!is_my_part(2)) return;
  for (size_t i = 0; i < 2 * FT_COUNT(VALUE_DIMS); i++) {
    flasht_problem problem = e4m3_problem(100 - (int64_t)(i % 2), 300, 64);
    problem.dtype = i / 2 == 1 ? FLASHT_BF16 : FLASHT_E4M3;
    problem.quantize = i / 2 == 1;
    problem.batch = 2;
    problem.heads = 6;
    problem.kv_heads = 3;
    problem.value_dim = VALUE_DIMS[i / 2];
    problem.schedule = "block_size=128x128 v_ahead=200";
    workload work = make_workload(problem, i);
    run_and_check(&work, "V transposed ahead");
    const size_t copy_bytes = (size_t)(2 * 3 * 384 * ft_divide_up(problem.value_dim, 128) * 128);
    if (!problem.quantize) assert_true(i % 2 ? work.workspace_bytes <= 16 : work.workspace_bytes == 256 + copy_bytes);
    free_workload(&work);
  }
}

static void draw_kernel(kernel_choice *choice, int index) {
  const bool all = index % 4 < 2 || on_blackwell(), hopper = index % 4 < 3;
  draw_key(choice);
  flasht_problem *problem = &choice->problem;
  problem->head_dim = ft_divide_up(problem->head_dim, 16) * 16;
  problem->value_dim = ft_divide_up(problem->value_dim, 16) * 16;
  problem->kv_dtype = FLASHT_E4M3;
  problem->q_dtype = all ? FLASHT_E4M3 : 0;
  const int64_t by_block = below(2);
  flasht_tensor *const descales[] = {&problem->v_descale, &problem->k_descale, &problem->q_descale};
  for (int i = 0; i < (all ? 3 : 2); i++)
    if (i == 0 || below(4)) *descales[i] = (flasht_tensor){ANY_VALUES, 100 * (int64_t)below(2), 7 * by_block, below(2)};
  choice->cache = below(all ? 3 : 2) == 0;
  choice->paged = choice->cache && below(2);
  choice->block_m = hopper ? 64 + 64 * below(4) : PICK(int, 16, 64, 128);
  choice->block_n = PICK(int, 32, 64, 96, 128);
  if (on_blackwell()) choice->block_m = PICK(int, 128, 256);
  char *end = choice->schedule;
  end += sprintf(end, "block_size=%dx%d decode=%s family=%s", choice->block_m, choice->block_n, below(3) ? "off" : "on",
                 on_blackwell() ? "blackwell"
                 : hopper       ? "hopper"
                                : "ampere");
  MAYBE_SET(end, "max", "running", "lazy", "frozen");
  MAYBE_SET(end, "stages", "1", "2");
  if (hopper) MAYBE_SET(end, "row_sum", "vector", "mma");
  if (all && !on_blackwell()) MAYBE_SET(end, "bank_keys", "128", "256");
  if (all && !on_blackwell()) MAYBE_SET(end, "v_ahead", "1");
  problem->schedule = choice->schedule;
}

TEST(random_schedules_and_problems) {
  enum { KERNELS = 24, PROBLEMS_PER_KERNEL = 4 };
  for (int index = 0; index < KERNELS / (on_blackwell() ? 2 : 1); index++) {
    if (!is_my_part(index / 4)) continue;
    reseed(2000 + index);
    kernel_choice choice;
    int attempts = 0;
    do {
      draw_kernel(&choice, index);
      assert_in_range(++attempts, 1, 200);
    } while (!has_a_plan(&choice));
    for (int i = 0; i < PROBLEMS_PER_KERNEL; i++) {
      workload work = draw_workload(&choice);
      run_and_check(&work, "random problem");
      free_workload(&work);
    }
  }
}

int main(int count, char **arguments) {
  start_kernel_tests(count, arguments);
  if (!on_blackwell()) require_architecture(HOPPER, HOPPER);
  const struct CMUnitTest tests[] = {cmocka_unit_test(a_stale_maximum_does_not_saturate_the_weights),
                                     cmocka_unit_test(small_weights_behind_strong_keys_are_kept),
                                     cmocka_unit_test(the_quantizer_is_as_accurate_when_keys_share_an_offset),
                                     cmocka_unit_test(a_negative_descale_is_applied),
                                     cmocka_unit_test(a_nan_row_under_a_window_spoils_no_other_block),
                                     cmocka_unit_test(the_tensor_cores_share_of_the_scores_gets_its_descales),
                                     cmocka_unit_test(long_rows_stay_accurate_whatever_the_mean_of_v),
                                     cmocka_unit_test(a_late_large_score_rescales_what_was_promoted),
                                     cmocka_unit_test(windowed_decoding_of_several_tokens_from_pages),
                                     cmocka_unit_test(the_quantizer_takes_dense_and_ragged_batches),
                                     cmocka_unit_test(v_is_transposed_ahead_where_enough_rows_share_it),
                                     cmocka_unit_test(random_schedules_and_problems)};
  return cmocka_run_group_tests(tests, NULL, NULL);
}
