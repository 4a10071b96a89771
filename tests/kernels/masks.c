// Explicit masks, the bias and dropout, on inputs whose right result is known. properties.c mixes them at random.
#include <math.h>

#include "tests/support/kernel_test.h"

static uint8_t *byte_at(const workload *work, ft_tensor_id id, int64_t row, int64_t key) {
  return workload_cell(work, id, 0, 0, row, key);
}

static const flasht_tensor SHARED_BY_HEADS = {NULL, 0, FLASHT_AUTO, 0};

// Rows and keys of 128 each make a document. Were a hidden tile loaded, its NaN would reach the output.
TEST(hidden_tiles_are_never_read) {
  for (ft_tensor_id id = FT_MASK; id <= FT_BLOCK_MASK; id++) {
    flasht_problem problem = usual_problem(512, 1536);
    problem.head_dim = 128;
    problem.heads = 1;
    ((flasht_tensor *)ft_tensor_of(&problem, id))->data = ANY_VALUES;
    workload work = make_workload(problem, 0);
    const ft_extent extent = ft_extent_of(&work.problem, id);
    for (int64_t i = 0; i < extent.rows * extent.columns; i++)
      *byte_at(&work, id, i / extent.columns, i % extent.columns) = i % extent.columns * 4 / extent.columns % 2 == 1;
    run_and_check(&work, "alternate quarters");
    const double before = output_at(&work, 300, 7);
    for (int key = 768; key < 1152; key++) set_values(&work, FT_V, key, EVERY, NAN);
    ft_error error;
    ASSERT_OK(run_workload(&work, &error));
    assert_true(output_at(&work, 300, 7) == before);
    free_workload(&work);
  }
}

TEST(empty_tiles_and_splits) {
  static const int32_t OFFSETS[] = {0, 1024, 1153};
  flasht_problem problem = with_offsets(usual_problem(1024, 1024), 2, OFFSETS, OFFSETS);
  problem.heads = 1;
  problem.block_mask = SHARED_BY_HEADS;
  problem.block_mask.data = ANY_VALUES;
  for (problem.splits = 1; problem.splits <= 4; problem.splits += 3) {
    workload work = make_workload(problem, 0);
    memset(byte_at(&work, FT_BLOCK_MASK, 1, 0), 0, (size_t)3 * 8);
    run_and_check(&work, "three empty rows of blocks");
    assert_true(output_at(&work, 128, 0) == 0 && work.lse[511] == -INFINITY && work.lse[1152] == -INFINITY);
    free_workload(&work);
  }
}

TEST(more_tiles_than_a_list_is_written_in_at_once) {
  flasht_problem problem = usual_problem(2, 70000);
  problem.head_dim = 8;
  problem.block_mask.data = ANY_VALUES;
  problem.block_mask_keys = 300;
  workload work = make_workload(problem, 0);
  run_and_check(&work, "a long list");
  free_workload(&work);
}

// Frameworks hide keys with minus infinity, the least finite number, or just a large one.
TEST(a_bias_that_hides_keys) {
  static const double HIDING[] = {-INFINITY, -3.38e38, -1e4};
  flasht_problem problem = usual_problem(70, 701);
  problem.bias = SHARED_BY_HEADS;
  problem.bias.data = ANY_VALUES;
  for (size_t i = 0; i < 2 * FT_COUNT(HIDING); i++) {
    problem.bias_dtype = i % 2 ? FLASHT_FP32 : 0;
    workload work = make_workload(problem, i);
    set_values(&work, FT_V, 5, EVERY, 3);
    for (int row = 0; row < 70; row++)
      for (int key = 0; key < 701; key++)
        if (row == 9 || (row == 8 ? key != 5 : key > 10 * row))
          write_number(&work, problem.bias_dtype, byte_at(&work, FT_BIAS, row, key), 0,
                       row == 9 ? -INFINITY : HIDING[i / 2]);
    run_and_check(&work, "hiding");
    assert_true(output_at(&work, 8, 0) == 3 && output_at(&work, 9, 0) == 0 && work.lse[9] == -INFINITY);
    free_workload(&work);
  }
}

TEST(philox_gives_its_published_values) {
  uint32_t words[4] = {0x243f6a88, 0x85a308d3, 0x13198a2e, 0x03707344};
  philox(words, 0xa4093822, 0x299f31d0);
  assert_memory_equal(words, ((uint32_t[]){0xd16cfe09, 0x94fdcceb, 0x5001e420, 0x24126ea1}), sizeof words);
}

// With q = 0 and v = 1, a row's output is the share of its weights that survive, over the share expected.
TEST(dropout_keeps_its_share_and_the_lse) {
  static const uint64_t OFFSET = 0;
  flasht_problem problem = usual_problem(100, 1000);
  problem.dropout = 0.3;
  problem.dropout_offset_pointer = &OFFSET;
  workload work = make_workload(problem, 0);
  set_values(&work, FT_Q, EVERY, EVERY, 0);
  set_values(&work, FT_V, EVERY, EVERY, 1);
  double means[2] = {0, 0};
  for (int i = 0; i < 2; i++) {
    *work.dropout_offset = (uint64_t)i;
    run_and_check(&work, "dropout");
    for (int row = 0; row < 100; row++) means[i] += output_at(&work, row, 0) / 100;
    assert_float_equal(means[i], 1, 0.01);
    assert_float_equal(work.lse[3], logf(1000), 1e-4);
  }
  assert_true(means[0] != means[1]);
  work.problem.dropout = 1;
  run_and_check(&work, "everything dropped");
  assert_true(output_at(&work, 5, 5) == 0);
  free_workload(&work);
}

int main(int count, char **arguments) {
  start_kernel_tests(count, arguments);
  require_architecture(FIRST_WITH_BF16, ANY_LATER);
  const struct CMUnitTest tests[] = {
      cmocka_unit_test(hidden_tiles_are_never_read),
      cmocka_unit_test(empty_tiles_and_splits),
      cmocka_unit_test(more_tiles_than_a_list_is_written_in_at_once),
      cmocka_unit_test(a_bias_that_hides_keys),
      cmocka_unit_test(philox_gives_its_published_values),
      cmocka_unit_test(dropout_keeps_its_share_and_the_lse),
  };
  return cmocka_run_group_tests(tests, NULL, NULL);
}
