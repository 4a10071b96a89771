// Batches whose sequences have lengths of their own. properties.c mixes them with the other features.
#include <math.h>

#include "tests/support/kernel_test.h"

static flasht_problem ragged_problem(int batch, const int32_t *q_offsets, const int32_t *kv_offsets) {
  return with_offsets(usual_problem(200, 200), batch, q_offsets, kv_offsets);
}

TEST(rows_before_and_after_the_sequences) {
  static const int32_t OFFSETS[] = {1, 4, 10};
  flasht_problem problem = ragged_problem(2, OFFSETS, OFFSETS);
  problem.total_q = problem.total_k = 12;
  for (; problem.batch >= 0; problem.batch -= 2) {
    workload work = make_workload(problem, 0);
    run_and_check(&work, "12 rows");
    assert_true(output_at(&work, 0, 5) == 0 && output_at(&work, 10, 5) == 0 && output_at(&work, 11, 63) == 0);
    assert_true(work.lse[11] == -INFINITY);
    free_workload(&work);
  }
}

TEST(padding_never_matters) {
  static const int32_t OFFSETS[] = {0, 3, 7, 9, 300}, USED[] = {2, 3, 1, 130};
  static const double FILLERS[] = {0, 100, NAN};
  flasht_problem problem = ragged_problem(4, OFFSETS, OFFSETS);
  problem.seqused_q = problem.seqused_k = USED;
  workload work = make_workload(problem, 0);
  uint16_t first[300 * 2 * 64];
  for (size_t i = 0; i < FT_COUNT(FILLERS); i++) {
    for (int sequence = 0; sequence < 4; sequence++)
      for (int row = OFFSETS[sequence] + USED[sequence]; row < OFFSETS[sequence + 1]; row++)
        for (ft_tensor_id id = FT_Q; id <= FT_V; id++) set_values(&work, id, row, EVERY, FILLERS[i]);
    run_and_check(&work, "padded");
    if (i == 0) memcpy(first, work.host[FT_OUT], sizeof first);
    assert_int_equal(memcmp(first, work.host[FT_OUT], sizeof first), 0);
  }
  free_workload(&work);
}

TEST(nan_stays_in_its_own_sequence) {
  static const int32_t OFFSETS[] = {0, 70, 75, 200};
  workload work = make_workload(ragged_problem(3, OFFSETS, OFFSETS), 0);
  for (int row = 70; row < 75; row++)
    for (ft_tensor_id id = FT_Q; id <= FT_V; id++) set_values(&work, id, row, EVERY, NAN);
  ft_error error;
  ASSERT_OK(run_workload(&work, &error));
  for (int row = 0; row < 200; row++) assert_int_equal(!isnan(output_at(&work, row, 0)), row < 70 || row >= 75);
  free_workload(&work);
}

TEST(empty_sequences) {
  static const int32_t QUERIES[] = {0, 0, 130, 137, 137}, KEYS[] = {0, 200, 330, 330, 395}, NO_KEYS[5] = {0};
  for (int i = 0; i < 4; i++) {
    flasht_problem problem = ragged_problem(4, QUERIES, i < 2 ? KEYS : NO_KEYS);
    problem.heads = 4;
    problem.kv_heads = 1;
    problem.causal = i % 2;
    workload work = make_workload(problem, 0);
    run_and_check(&work, "empty sequences");
    assert_true(output_at(&work, 133, 0) == 0);
    free_workload(&work);
  }
}

TEST(many_short_sequences) {
  const int batch = on_emulator() ? 300 : 65536;
  int32_t *offsets = test_calloc((size_t)batch + 1, sizeof *offsets);
  for (int i = 0; i < batch; i++) offsets[i + 1] = offsets[i] + i % 9;
  flasht_problem problem = ragged_problem(batch, offsets, offsets);
  problem.heads = 1;
  problem.q_length = problem.kv_length = 8;
  workload work = make_workload(problem, 0);
  run_and_check(&work, "many sequences");
  free_workload(&work);
  test_free(offsets);
}

TEST(bad_offsets_stay_in_bounds) {
  static const int32_t USED[] = {-5, INT32_MAX, 7, INT32_MIN};
  for (size_t i = 0; i < BAD_OFFSET_CASES; i++) {
    flasht_problem problem = usual_problem(200, 200);
    problem.causal = FLASHT_CAUSAL_BOTTOM_RIGHT;
    problem.seqused_q = problem.seqused_k = i % 2 ? USED : NULL;
    run_with_bad_offsets(problem, i);
  }
}

int main(int count, char **arguments) {
  start_kernel_tests(count, arguments);
  require_architecture(FIRST_WITH_BF16, ANY_LATER);
  const struct CMUnitTest tests[] = {
      cmocka_unit_test(rows_before_and_after_the_sequences),
      cmocka_unit_test(padding_never_matters),
      cmocka_unit_test(nan_stays_in_its_own_sequence),
      cmocka_unit_test(empty_sequences),
      cmocka_unit_test(many_short_sequences),
      cmocka_unit_test(bad_offsets_stay_in_bounds),
  };
  return cmocka_run_group_tests(tests, NULL, NULL);
}
