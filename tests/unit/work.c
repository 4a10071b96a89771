// How problems divide on a GPU of real size, which the emulator's few SMs cannot show.
#include "runtime/work.h"

#include "tests/support/testing.h"

enum { SMS = 132, MAIN = 0, MERGE = 1 };

static ft_error error;
static ft_work work;

static flasht_problem decoding(int64_t batch, int64_t length) {
  flasht_problem problem;
  flasht_problem_init(&problem);
  problem.dtype = FLASHT_BF16;
  problem.batch = batch;
  problem.heads = 32;
  problem.kv_heads = 8;
  problem.q_length = 1;
  problem.kv_length = length;
  problem.head_dim = 128;
  return problem;
}

static bool divide(flasht_problem given) {
  flasht_problem problem;
  ft_record record;
  return ft_parse_record(
             "tiling rows=64 keys=128 packed=1 slices=1 resident=1\n"
             "launch entry=a grid=persistent block_m=64 threads=256\n"
             "launch entry=b grid=per_rows block_m=16 when=splitting threads=256",
             &record, &error) &&
         ft_resolve_problem(&given, &problem, &error) && ft_divide_work(&record, &problem, SMS, &work, &error);
}

TEST(few_blocks_are_split_to_fill_the_gpu) {
  ASSERT_OK(divide(decoding(1, 131072)));
  assert_true(work.splits == 16 && work.grids[MAIN] == 128 && work.grids[MERGE] == 2);
  assert_int_equal(work.workspace_bytes, 256 + 16 * 32 * (128 + 2) * 4);
  ASSERT_OK(divide(decoding(9, 8192)));
  assert_int_equal(work.splits, 7);  // 504 blocks, in four waves of 132
}

TEST(enough_blocks_or_few_keys_are_not) {
  flasht_problem windowed = decoding(1, 131072);
  windowed.window_left = 200;
  windowed.causal = FLASHT_CAUSAL_BOTTOM_RIGHT;
  const flasht_problem problems[] = {decoding(16, 8192), decoding(128, 1024), decoding(1, 200), windowed};
  for (size_t i = 0; i < FT_COUNT(problems); i++) {
    ASSERT_OK(divide(problems[i]));
    assert_true(work.splits == 1 && work.grids[MERGE] == 0 && work.workspace_bytes == 0);
  }
}

TEST(a_fixed_count_holds_or_is_refused) {
  flasht_problem problem = decoding(128, 1024);
  problem.splits = 256;
  ASSERT_OK(divide(problem));
  assert_int_equal(work.splits, 256);
  problem.batch = 2000000;
  ASSERT_REFUSED(divide(problem), FT_UNSUPPORTED, "split the batch");
}

static flasht_problem training(int64_t batch, int64_t length, int64_t heads, int64_t kv_heads, int causal) {
  flasht_problem problem = decoding(batch, length);
  problem.pass = FLASHT_BACKWARD, problem.causal = causal;
  problem.q_length = length, problem.heads = heads, problem.kv_heads = kv_heads;
  return problem;
}

#define BACKWARD_RECORD                                                                      \
  "tiling rows=64 keys=128 slices=1 resident=1\nslots bytes=896\nsums row=512 tile=131200\n" \
  "launch entry=a grid=persistent_on_keys threads=512"

static bool divide_by(const char *text, flasht_problem given) {
  flasht_problem problem;
  ft_record record;
  return ft_parse_record(text, &record, &error) && ft_resolve_problem(&given, &problem, &error) &&
         ft_divide_work(&record, &problem, SMS, &work, &error);
}

static bool divide_backward(flasht_problem given) { return divide_by(BACKWARD_RECORD, given); }

TEST(many_short_sequences_leave_sms_to_round_their_gradients) {
  ASSERT_OK(divide_by(BACKWARD_RECORD " columns=640", training(16, 1024, 16, 16, 1)));
  assert_in_range(work.grids[MAIN], SMS - 12, SMS - 4);
  const flasht_problem others[] = {training(1, 16384, 16, 16, 0), training(1, 1024, 16, 16, 1)};
  for (size_t i = 0; i < FT_COUNT(others); i++) {
    ASSERT_OK(divide_by(BACKWARD_RECORD " columns=640", others[i]));
    assert_in_range(work.grids[MAIN], 128, SMS);
  }
}

TEST(few_tiles_of_keys_are_split_to_fill_the_gpu) {
  static const int32_t OFFSETS[3];
  flasht_problem few_keys = training(1, 32768, 12, 12, 0), packed = training(2, 6000, 4, 1, 1);
  few_keys.kv_length = 512;
  packed.cu_seqlens_q = packed.cu_seqlens_k = OFFSETS, packed.total_q = packed.total_k = 8192;
  const flasht_problem problems[] = {training(1, 8192, 4, 1, 1), training(1, 4096, 16, 2, 1), few_keys, packed};
  for (size_t i = 0; i < FT_COUNT(problems); i++) {
    ASSERT_OK(divide_backward(problems[i]));
    assert_true(work.parts.count >= 8 && work.grids[MAIN] == SMS);
  }
}

TEST(of_many_tiles_only_the_last_wave_is_split) {
  ASSERT_OK(divide_backward(training(1, 16384, 16, 16, 0)));
  assert_true(work.parts.count > 1 && work.parts.heads == 1 && work.parts.tiles == 128);
  const flasht_problem level[] = {training(1, 16384, 16, 16, 1), training(16, 1024, 16, 16, 0),
                                  training(33, 4096, 1, 1, 0), training(1, 128, 1, 1, 0)};
  for (size_t i = 0; i < FT_COUNT(level); i++) {
    ASSERT_OK(divide_backward(level[i]));
    assert_true(work.parts.count == 1 && work.parts.tiles == 0);
  }
}

TEST(a_margin_leaves_sms_free) {
  flasht_problem forward = decoding(128, 1024), backward = training(1, 16384, 16, 16, 1);
  forward.sm_margin = 8, backward.sm_margin = 1000;
  ASSERT_OK(divide(forward));
  assert_int_equal(work.grids[MAIN], SMS - 8);
  ASSERT_OK(divide_backward(backward));
  assert_int_equal(work.grids[MAIN], 1);
}

TEST(few_rows_on_many_keys_take_the_kernels_that_split) {
  flasht_problem given = training(1, 256, 8, 8, 0), problem;
  given.pass = FLASHT_FORWARD, given.kv_length = 50176;
  ASSERT_OK(ft_resolve_problem(&given, &problem, &error));
  assert_int_equal(ft_shape_of(&problem), FT_SHAPE_DECODE);
  problem.splits = 1;
  assert_int_equal(ft_shape_of(&problem), FT_SHAPE_LONG);
}

TEST(short_sequences_take_sums_for_their_own_rows) {
  static const int32_t OFFSETS[1];
  flasht_problem problem = training(65536, 8, 4, 4, 1);
  const size_t q_bytes = (size_t)65536 * 8 * 4 * 128 * 2;
  ASSERT_OK(divide_backward(problem));
  assert_true(work.workspace_bytes < 3 * q_bytes);
  problem.cu_seqlens_q = problem.cu_seqlens_k = OFFSETS, problem.total_q = problem.total_k = INT64_C(65536) * 8;
  ASSERT_OK(divide_backward(problem));
  assert_true(work.workspace_bytes < 3 * q_bytes);
}

int main(void) {
  const struct CMUnitTest tests[] = {cmocka_unit_test(few_blocks_are_split_to_fill_the_gpu),
                                     cmocka_unit_test(enough_blocks_or_few_keys_are_not),
                                     cmocka_unit_test(a_fixed_count_holds_or_is_refused),
                                     cmocka_unit_test(few_tiles_of_keys_are_split_to_fill_the_gpu),
                                     cmocka_unit_test(of_many_tiles_only_the_last_wave_is_split),
                                     cmocka_unit_test(many_short_sequences_leave_sms_to_round_their_gradients),
                                     cmocka_unit_test(a_margin_leaves_sms_free),
                                     cmocka_unit_test(few_rows_on_many_keys_take_the_kernels_that_split),
                                     cmocka_unit_test(short_sequences_take_sums_for_their_own_rows)};
  return cmocka_run_group_tests(tests, NULL, NULL);
}
