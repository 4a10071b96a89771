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
  windowed.window_left = 300;
  windowed.causal = FLASHT_CAUSAL_BOTTOM_RIGHT;
  const flasht_problem problems[] = {decoding(16, 8192), decoding(128, 1024), decoding(1, 300), windowed};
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

int main(void) {
  const struct CMUnitTest tests[] = {cmocka_unit_test(few_blocks_are_split_to_fill_the_gpu),
                                     cmocka_unit_test(enough_blocks_or_few_keys_are_not),
                                     cmocka_unit_test(a_fixed_count_holds_or_is_refused)};
  return cmocka_run_group_tests(tests, NULL, NULL);
}
