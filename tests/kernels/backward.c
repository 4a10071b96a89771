// The backward pass on inputs that have broken other libraries. backward_properties.c mixes features at random.
#include <math.h>
#include <stdio.h>
#include <stdlib.h>

#include "generator/hash.h"
#include "tests/support/kernel_test.h"

static flasht_problem backward_problem(int64_t q_length, int64_t kv_length) {
  flasht_problem problem = usual_problem(q_length, kv_length);
  problem.pass = FLASHT_BACKWARD;
  return problem;
}

static flasht_problem ragged_problem(int batch, const int32_t *q_offsets, const int32_t *kv_offsets) {
  return with_offsets(backward_problem(200, 200), batch, q_offsets, kv_offsets);
}

static double value_at(const workload *work, ft_tensor_id id, int64_t row) {
  return half_decode(work->problem.dtype, workload_row(work, id, 0, 0, row)[3]);
}

static void check_problem(flasht_problem problem, const char *label) {
  workload work = make_workload(problem, 0);
  run_and_check(&work, label);
  free_workload(&work);
}

static flasht_problem in_parts(flasht_problem problem, int parts, char schedule[static 256]) {
  snprintf(schedule, 256, "%s parts=%d", problem.schedule ? problem.schedule : "", parts);
  problem.schedule = schedule;
  return problem;
}

static void check_in_parts(flasht_problem problem, int parts, const char *label) {
  char schedule[256];
  check_problem(in_parts(problem, parts, schedule), label);
}

TEST(one_key) {
  flasht_problem problem = backward_problem(76, 1);
  problem.dtype = FLASHT_FP16;
  problem.head_dim = 32;
  workload work = make_workload(problem, 0);
  for (ft_tensor_id id = FT_Q; id <= FT_V; id++) scale_values(&work, id, 3);
  set_values(&work, FT_D_OUT, EVERY, EVERY, 1);
  run_and_check(&work, "one key");
  assert_true(value_at(&work, FT_D_V, 0) == 76 && fabs(value_at(&work, FT_D_Q, 5)) < 1e-5 &&
              fabs(value_at(&work, FT_D_K, 0)) < 1e-5);
  free_workload(&work);
}

// dP is 64 x 4,096 for one key and minus that for the other, so dS is twice what fp16 holds.
TEST(fp16_gradients_that_fit_do_not_overflow) {
  for (int size = 4; size <= 1024; size *= 16) {
    const double value = size;
    flasht_problem problem = backward_problem(1, 2);
    problem.dtype = FLASHT_FP16;
    workload work = make_workload(problem, 0);
    set_values(&work, FT_Q, EVERY, EVERY, 0), set_values(&work, FT_K, EVERY, EVERY, 0);
    set_values(&work, FT_K, 0, 3, 1);
    set_values(&work, FT_V, 0, EVERY, value), set_values(&work, FT_V, 1, EVERY, -value);
    set_values(&work, FT_D_OUT, EVERY, EVERY, 4096 / value);
    run_and_check(&work, "large dS");
    assert_true(value_at(&work, FT_D_Q, 0) == 16384);
    free_workload(&work);
  }
}

TEST(fp16_blocks_with_gradients_of_unlike_sizes) {
  flasht_problem problem = backward_problem(400, 150);
  problem.dtype = FLASHT_FP16;
  problem.bias.data = problem.d_bias.data = ANY_VALUES;
  workload work = make_workload(problem, 0);
  for (int row = 0; row < 400; row++) {
    uint16_t *values = workload_row(&work, FT_D_OUT, 0, 0, row);
    for (int i = 0; i < 64; i++)
      write_number(&work, 0, values, i, read_number(&work, 0, values, i) * (1 << row / 64 * 3 % 7));
  }
  run_and_check(&work, "gains");
  free_workload(&work);
}

TEST(a_negative_alibi_slope_and_a_partial_tile) {
  flasht_problem problem = backward_problem(1025, 1025);
  problem.causal = FLASHT_CAUSAL_BOTTOM_RIGHT;
  problem.heads = 1;
  problem.alibi_slopes = ANY_VALUES;
  workload work = make_workload(problem, 0);
  work.alibi_slopes[0] = -1;
  run_and_check(&work, "slope -1");
  free_workload(&work);
}

TEST(softcap_has_its_derivative) {
  flasht_problem problem = backward_problem(257, 257);
  problem.causal = FLASHT_CAUSAL_BOTTOM_RIGHT;
  problem.heads = 1;
  problem.head_dim = 256;
  problem.softcap = 50;
  workload work = make_workload(problem, 0);
  scale_values(&work, FT_Q, 8);
  scale_values(&work, FT_K, 8);
  run_and_check(&work, "softcap");
  free_workload(&work);
}

TEST(peaked_and_one_hot_rows) {
  static const double BOOSTS[] = {8, 30, 200};
  for (size_t i = 0; i < 2 * FT_COUNT(BOOSTS); i++) {
    flasht_problem problem = backward_problem(70, 600);
    problem.dtype = i % 2 ? FLASHT_FP16 : FLASHT_BF16;
    workload work = make_workload(problem, i);
    boost_key(&work, 300, BOOSTS[i / 2]);
    run_and_check(&work, "one key stands out");
    scale_values(&work, FT_Q, 6);
    run_and_check(&work, "peaked");
    free_workload(&work);
  }
}

// The two keys' values nearly cancel in dP - rowsum(dO x O), and so do the baseline's roundings, but not the output's.
TEST(nearly_one_hot_rows_keep_their_small_gradients) {
  for (size_t i = 0; i < 4; i++) {
    flasht_problem problem = backward_problem(90, i < 2 ? 2 : 1);
    problem.dtype = i % 2 ? FLASHT_FP16 : FLASHT_BF16;
    problem.value_dim = 72, problem.dropout = i < 2 ? 0 : 0.1;
    workload work = make_workload(problem, i);
    boost_key(&work, 0, 7);
    run_and_check(&work, "nearly one-hot");
    for (size_t row = 0; i >= 2 && row < 90; row++) assert_true(fabs(value_at(&work, FT_D_Q, (int64_t)row)) < 1e-5);
    free_workload(&work);
  }
}

// With equal scores the output is a mean, which float32 holds exactly.
TEST(the_residual_is_what_rounding_drops) {
  static const int64_t ROWS[] = {5, 70, 70}, KEYS[] = {1024, 4, 4}, COLUMNS[] = {40, 104, 264};
  for (size_t i = 0; i < FT_COUNT(ROWS); i++) {
    flasht_problem problem = usual_problem(ROWS[i], KEYS[i]);
    problem.batch = 2, problem.value_dim = COLUMNS[i], problem.splits = i == 0 ? 2 : 0,
    problem.out_residual = ANY_VALUES;
    workload work = make_workload(problem, i);
    set_values(&work, FT_Q, EVERY, EVERY, 0), set_values(&work, FT_V, EVERY, EVERY, 1);
    for (int64_t key = 0; key < KEYS[i] / 4; key++)
      for (int64_t column = 0; column < COLUMNS[i]; column++)
        set_values(&work, FT_V, key, column, 1 + (double)(column % 7) / 128);
    run_and_check(&work, "a mean");
    static const int STEPS[] = {0, 64, 127, -64, 0, 64, -128};  // of 2^-15; ties round to even, and 128 does not fit
    for (size_t at = 0; at < work.rows * (size_t)COLUMNS[i]; at++) {
      const int expected = STEPS[at % (size_t)COLUMNS[i] % 7];
      if (expected == 127 || expected == -128) assert_true(abs(work.out_residual[at]) >= 127);
      else assert_int_equal(work.out_residual[at], expected);
    }
    free_workload(&work);
  }
}

TEST(heads_past_256_columns) {
  static const int64_t SIZES[][2] = {{512, 512}, {576, 512}, {64, 264}};
  for (size_t i = 0; i < FT_COUNT(SIZES); i++) {
    flasht_problem problem = backward_problem(75, 70);
    problem.head_dim = SIZES[i][0], problem.value_dim = SIZES[i][1], problem.kv_heads = 1;
    problem.causal = i % 2 ? FLASHT_CAUSAL_NONE : FLASHT_CAUSAL_BOTTOM_RIGHT, problem.deterministic = i == 1;
    problem.dtype = i == 2 ? FLASHT_FP16 : FLASHT_BF16;
    check_in_parts(problem, 1 + (int)i, "wide heads");
  }
}

// Every key scores the same, so each has a quarter of the weight, which the LSE is too coarse to tell.
TEST(huge_and_very_negative_logits) {
  static const double SIZES[] = {32, -32, 133120, -133120};
  for (size_t i = 0; i < FT_COUNT(SIZES); i++) {
    workload work = make_workload(backward_problem(20, 4), i);
    set_values(&work, FT_Q, EVERY, EVERY, fabs(SIZES[i]));
    set_values(&work, FT_K, EVERY, EVERY, SIZES[i]);
    set_values(&work, FT_V, EVERY, EVERY, 2);
    set_values(&work, FT_D_OUT, EVERY, EVERY, 1);
    run_and_check(&work, "equal scores");
    assert_true(value_at(&work, FT_D_V, 2) == 5 && value_at(&work, FT_D_Q, 7) == 0);
    free_workload(&work);
  }
}

TEST(rows_without_keys) {
  flasht_problem problem = backward_problem(5, 2);
  problem.causal = FLASHT_CAUSAL_BOTTOM_RIGHT;
  for (; problem.kv_length >= 0; problem.kv_length -= 2) {
    workload work = make_workload(problem, 0);
    run_and_check(&work, "no keys");
    assert_true(value_at(&work, FT_D_Q, 2) == 0);
    free_workload(&work);
  }
  problem.q_length = 0;
  problem.kv_length = 9;
  problem.sinks = problem.d_sinks = ANY_VALUES;
  check_problem(problem, "no queries");
}

TEST(padding_and_rows_in_no_sequence) {
  static const int32_t OFFSETS[] = {0, 3, 7, 9}, USED[] = {2, 3, 1};
  flasht_problem problem = ragged_problem(3, OFFSETS, OFFSETS);
  problem.seqused_q = problem.seqused_k = USED;
  problem.total_q = problem.total_k = 12;
  workload work = make_workload(problem, 0);
  static const int PADDING[] = {2, 6, 8, 10, 11};
  for (size_t i = 0; i < FT_COUNT(PADDING); i++)
    for (ft_tensor_id id = FT_Q; id <= FT_D_OUT; id++) set_values(&work, id, PADDING[i], EVERY, i % 2 ? 100 : NAN);
  run_and_check(&work, "padded");
  for (size_t i = 0; i < FT_COUNT(PADDING); i++)
    for (ft_tensor_id id = FT_D_Q; id <= FT_D_V; id++) assert_true(value_at(&work, id, PADDING[i]) == 0);
  free_workload(&work);
}

TEST(empty_sequences) {
  static const int32_t QUERIES[] = {0, 0, 130, 137, 137}, KEYS[] = {0, 200, 330, 330, 395};
  flasht_problem problem = ragged_problem(4, QUERIES, KEYS);
  problem.heads = 4;
  problem.kv_heads = 1;
  workload work = make_workload(problem, 0);
  run_and_check(&work, "empty sequences");
  assert_true(value_at(&work, FT_D_Q, 133) == 0 && value_at(&work, FT_D_K, 100) == 0 &&
              value_at(&work, FT_D_V, 394) == 0);
  free_workload(&work);
}

TEST(many_short_sequences) {
  const int batch = on_emulator() ? 70 : 65536;
  int32_t *offsets = test_calloc((size_t)batch + 1, sizeof *offsets);
  for (int i = 0; i < batch; i++) offsets[i + 1] = offsets[i] + 4;
  flasht_problem ragged = ragged_problem(batch, offsets, offsets), dense = backward_problem(4, 4);
  ragged.heads = dense.heads = 1;
  ragged.q_length = ragged.kv_length = 4;
  dense.batch = batch;
  check_problem(ragged, "ragged");
  check_problem(dense, "dense");
  test_free(offsets);
}

// Each KV head has five tiles of 128 keys, so its last run of tiles is short.
TEST(causal_grouped_heads_with_many_tiles) {
  flasht_problem problem = backward_problem(530, 530);
  problem.causal = FLASHT_CAUSAL_BOTTOM_RIGHT;
  problem.heads = 6, problem.kv_heads = 2;
  for (; problem.deterministic < 2; problem.deterministic++) check_problem(problem, "grouped heads");
}

// Parts end within a block's heads, and many have no visits.
TEST(tiles_in_parts) {
  static const int32_t QUERIES[] = {0, 1, 330, 330, 397}, KEYS[] = {0, 140, 410, 500, 501};
  flasht_problem dense = backward_problem(333, 400), ragged = ragged_problem(4, QUERIES, KEYS);
  dense.causal = ragged.causal = FLASHT_CAUSAL_BOTTOM_RIGHT;
  dense.heads = ragged.heads = 6, dense.kv_heads = ragged.kv_heads = 2;
  dense.head_dim = 72, dense.value_dim = 40, dense.deterministic = 1;
  check_in_parts(dense, 11, "dense parts");
  check_in_parts(ragged, 4, "ragged parts");
}

// A tile's visits start in the middle of its rows, and go round.
TEST(a_sliding_window_in_parts_and_whole) {
  flasht_problem problem = backward_problem(900, 830);
  problem.heads = 2, problem.kv_heads = 1, problem.deterministic = 1;
  problem.window_left = 200, problem.window_right = 57;
  for (int parts = 1; parts <= 3; parts += 2) check_in_parts(problem, parts, "window");
}

// Seven tiles leave SMs idle in the last wave on any GPU, so the last heads are split. On the emulator others are not.
TEST(the_call_chooses_its_parts) {
  flasht_problem problem = backward_problem(1200, 20);
  problem.batch = 7, problem.heads = 4, problem.kv_heads = 1, problem.head_dim = 16;
  problem.device = on_emulator();  // its second GPU has the most SMs
  check_problem(problem, "a split tail");
}

TEST(any_strides_of_d_out) {
  flasht_problem problem = backward_problem(70, 70);
  problem.batch = 2;
  problem.d_out.batch_stride = problem.d_out.head_stride = 0;
  check_problem(problem, "broadcast");
  problem.d_out.row_stride = 0;
  problem.d_out.head_stride = 64;
  check_problem(problem, "one row for each head");
}

// Each launch on the emulator runs in another order.
static void check_that_bits_repeat(flasht_problem problem) {
  const int repeats = on_emulator() ? 4 : 50;
  problem.deterministic = 1;
  problem.device = on_emulator();  // its second GPU has the most SMs
  workload work = make_workload(problem, 0);
  ft_error error;
  uint64_t first = 0;
  for (int i = 0; i < repeats; i++) {
    ASSERT_OK(run_workload(&work, &error));
    // The workspace holds dQ before its rounding, which would hide most differences.
    enum { STAMPED_BYTES = 32 };  // which differ from call to call
    char *sums = test_malloc(work.workspace_bytes);
    assert_int_equal(gpu.cuMemcpyDtoH(sums, work.workspace, work.workspace_bytes), 0);
    uint64_t digest = ft_hash(sums + STAMPED_BYTES, work.workspace_bytes - STAMPED_BYTES, 0);
    test_free(sums);
    for (ft_tensor_id id = FT_D_Q; id <= FT_D_V; id++) digest = ft_hash(work.host[id], 2 * work.elements[id], digest);
    if (i == 0) first = digest;
    assert_int_equal(digest, first);
  }
  run_and_check(&work, "deterministic");
  free_workload(&work);
}

TEST(deterministic_mode_repeats) {
  const int length = on_emulator() ? 400 : 2048;
  flasht_problem problem = backward_problem(length, length);
  problem.causal = FLASHT_CAUSAL_BOTTOM_RIGHT;
  problem.heads = on_emulator() ? 2 : 8;
  problem.kv_heads = on_emulator() ? 1 : 2;
  check_that_bits_repeat(problem);
}

// One tile's parts all run at once, and the later ones are shorter, so they finish first.
TEST(parts_add_in_a_fixed_order) {
  flasht_problem problem = backward_problem(700, 60);
  char schedule[256];
  problem.heads = 2, problem.kv_heads = 1;
  check_that_bits_repeat(in_parts(problem, 6, schedule));
}

TEST(bad_offsets_stay_in_bounds) {
  flasht_problem problem = backward_problem(200, 200);
  problem.heads = problem.deterministic = 1;
  for (size_t i = 0; i < BAD_OFFSET_CASES; i++) run_with_bad_offsets(problem, i);
}

int main(int count, char **arguments) {
  start_kernel_tests(count, arguments);
  require_architecture(FIRST_WITH_BF16, ANY_LATER);
  const struct CMUnitTest tests[] = {
      cmocka_unit_test(one_key),
      cmocka_unit_test(fp16_gradients_that_fit_do_not_overflow),
      cmocka_unit_test(fp16_blocks_with_gradients_of_unlike_sizes),
      cmocka_unit_test(a_negative_alibi_slope_and_a_partial_tile),
      cmocka_unit_test(softcap_has_its_derivative),
      cmocka_unit_test(peaked_and_one_hot_rows),
      cmocka_unit_test(nearly_one_hot_rows_keep_their_small_gradients),
      cmocka_unit_test(the_residual_is_what_rounding_drops),
      cmocka_unit_test(heads_past_256_columns),
      cmocka_unit_test(huge_and_very_negative_logits),
      cmocka_unit_test(rows_without_keys),
      cmocka_unit_test(padding_and_rows_in_no_sequence),
      cmocka_unit_test(empty_sequences),
      cmocka_unit_test(many_short_sequences),
      cmocka_unit_test(causal_grouped_heads_with_many_tiles),
      cmocka_unit_test(tiles_in_parts),
      cmocka_unit_test(a_sliding_window_in_parts_and_whole),
      cmocka_unit_test(the_call_chooses_its_parts),
      cmocka_unit_test(any_strides_of_d_out),
      cmocka_unit_test(deterministic_mode_repeats),
      cmocka_unit_test(parts_add_in_a_fixed_order),
      cmocka_unit_test(bad_offsets_stay_in_bounds),
  };
  return cmocka_run_group_tests(tests, NULL, NULL);
}
