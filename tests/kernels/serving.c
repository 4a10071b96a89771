// Results that do not depend on the batch, and masks over draft tokens.
#include <math.h>

#include "tests/support/kernel_test.h"

enum { PROMPT = 420, HEADS = 4 };

static double value_at(int64_t token, int64_t head, int64_t column, ft_tensor_id id) {
  uint64_t state = (uint64_t)(((token * 8 + head) * 1024 + column) * 4 + id);
  const double value = (double)(next_random(&state) % 4001) / 1000 - 2;
  return id == FT_Q && token % 16 == 5 ? 3000 * value : value;  // a few rows' scores are huge
}

static void write_prompt(workload *work, int64_t number) {
  const sequence_view sequence = view_sequence(work, number);
  const flasht_problem *own = &sequence.problem;
  for (int64_t head = 0; head < HEADS; head++)
    for (int64_t column = 0; column < own->head_dim; column++) {
      for (int64_t row = 0; row < own->q_length; row++)
        write_number(work, 0, workload_row(work, FT_Q, sequence.q_batch, head, sequence.q_start + row), column,
                     value_at(own->kv_length - own->q_length + row, head, column, FT_Q));
      for (int64_t key = 0; head < own->kv_heads && key < own->kv_length; key++)
        for (ft_tensor_id id = FT_K; id <= FT_V; id++)
          write_number(work, 0, work->host[id] + key_offset(work, id, &sequence, head, key), column,
                       value_at(key, head, column, id));
    }
}

// The prompt's tokens from `first` to `end`, between a decoding request and another prompt of `other` tokens.
static workload run_piece(flasht_problem problem, int32_t first, int32_t end, int32_t other) {
  const int32_t offsets[] = {0, 1, 1 + end - first, 1 + end - first + other}, lengths[] = {333, end, other};
  problem.batch = 3;
  problem.q_length = other > end - first ? other : end - first;
  problem.kv_length = 2304;
  problem.cu_seqlens_q = offsets, problem.total_q = offsets[3];
  problem.cache_seqlens = lengths;
  problem.page_table = ANY_VALUES;
  problem.page_size = 16, problem.cache_entries = 3 * 2304 / 16;
  workload work = make_workload(problem, (uint64_t)first);
  write_prompt(&work, 1);
  run_and_check(&work, "a piece");
  return work;
}

static size_t count_changed_rows(flasht_problem problem) {
  static const int32_t PIECES[][3] = {{0, 70, 0},      {70, 71, 0},   {71, 301, 3},
                                      {301, 302, 150}, {302, 360, 0}, {419, 420, 0}};
  problem.heads = HEADS, problem.kv_heads = 2;
  problem.causal = FLASHT_CAUSAL_BOTTOM_RIGHT;
  workload whole = make_workload(problem, 0);
  write_prompt(&whole, 0);
  run_and_check(&whole, "the whole prompt");
  size_t changed = 0;
  for (size_t i = 0; i < FT_COUNT(PIECES); i++) {
    workload piece = run_piece(problem, PIECES[i][0], PIECES[i][1], PIECES[i][2]);
    for (int64_t token = PIECES[i][0], row = 1; token < PIECES[i][1]; token++, row++)
      for (int64_t head = 0; head < HEADS; head++)
        changed += whole.lse[head * PROMPT + token] != piece.lse[head * piece.problem.total_q + row] ||
                   memcmp(workload_row(&whole, FT_OUT, 0, head, token), workload_row(&piece, FT_OUT, 0, head, row),
                          2 * (size_t)problem.head_dim) != 0;
    free_workload(&piece);
  }
  free_workload(&whole);
  return changed;
}

TEST(invariant_rows_depend_on_neither_the_batch_nor_the_cut) {
  flasht_problem problem = usual_problem(PROMPT, PROMPT);
  assert_true(count_changed_rows(problem) > 0);
  problem.invariant = true;
  assert_int_equal(count_changed_rows(problem), 0);
  problem.dtype = FLASHT_FP16;
  problem.head_dim = 128;
  problem.window_left = 200;
  problem.softcap = 30;
  assert_int_equal(count_changed_rows(problem), 0);
}

static void assert_refused(flasht_problem problem, const char *cause) {
  assert_int_not_equal(flasht_supported(&problem), FLASHT_OK);
  ASSERT_CONTAINS(flasht_last_error(), cause);
}

TEST(what_would_not_be_invariant_is_refused) {
  flasht_problem usual = usual_problem(1, 100);
  usual.invariant = true;
  flasht_problem problem = usual;
  problem.splits = 2;
  assert_refused(problem, "invariant splits no keys");
  problem = usual, problem.mask.data = ANY_VALUES;
  assert_refused(problem, "invariant goes with no mask");
  problem = usual, problem.schedule = "max=lazy";
  assert_refused(problem, "invariant needs max=running");
}

static flasht_problem draft_problem(int batch, int64_t drafts, const int32_t *lengths) {
  flasht_problem problem = usual_problem(drafts, 704);
  problem.batch = batch;
  problem.heads = HEADS, problem.kv_heads = 1;
  problem.cache_seqlens = lengths;
  problem.mask.data = ANY_VALUES;
  problem.draft_mask = true;
  return problem;
}

// Tokens 1 and 2 both follow token 0, and token 3 follows token 2.
TEST(a_draft_token_sees_the_prefix_and_its_ancestors) {
  static const uint8_t TREE[4][4] = {{1, 0, 0, 0}, {1, 1, 0, 0}, {1, 0, 1, 0}, {1, 0, 1, 1}};
  static const double SUMS[] = {16, 16 + 32, 16 + 64, 16 + 64 + 128}, COUNTS[] = {127, 128, 128, 129};
  flasht_problem problem = draft_problem(1, 4, (int32_t[]){130});
  problem.mask.batch_stride = problem.mask.head_stride = 0;
  workload work = make_workload(problem, 0);
  memcpy(work.host[FT_MASK], TREE, sizeof TREE);
  set_values(&work, FT_Q, EVERY, EVERY, 0);
  for (int key = 0; key < 130; key++) set_values(&work, FT_V, key, EVERY, key < 126 ? 0 : 16 << (key - 126));
  run_and_check(&work, "a tree");
  for (int row = 0; row < 4; row++) assert_true(fabs(output_at(&work, row, 0) * COUNTS[row] / SUMS[row] - 1) < 0.005);
  free_workload(&work);
}

TEST(draft_masks_of_every_size) {
  static const int32_t OFFSETS[] = {0, 7, 157, 158, 170};
  for (int variant = 0; variant < 4; variant++) {
    flasht_problem problem = draft_problem(4, variant < 2 ? 12 : 150, (int32_t[]){700, 406, 128, 5});
    if (variant >= 2) problem.cu_seqlens_q = OFFSETS, problem.total_q = 170;
    problem.scale = variant % 2 ? -0.1 : 0.2;
    problem.splits = variant == 1 ? 3 : 0;
    workload work = make_workload(problem, (uint64_t)variant);
    run_and_check(&work, "drafts");
    free_workload(&work);
  }
}

TEST(more_drafts_than_the_mask_covers_is_a_mistake) {
  ft_error error;
  flasht_problem problem = draft_problem(2, 150, (int32_t[]){300, 300});
  problem.cu_seqlens_q = (int32_t[]){0, 151, 160}, problem.total_q = 160;
  workload work = make_workload(problem, 0);
  ASSERT_OK(run_workload(&work, &error));
  assert_int_equal(take_mistakes(), 1 << FLASHT_LONGER_THAN_MASK);
  assert_true(isnan(output_at(&work, 0, 0)) && isfinite(output_at(&work, 151, 0)));
  free_workload(&work);
}

int main(int count, char **arguments) {
  start_kernel_tests(count, arguments);
  require_architecture(FIRST_WITH_BF16, ANY_LATER);
  const struct CMUnitTest tests[] = {cmocka_unit_test(invariant_rows_depend_on_neither_the_batch_nor_the_cut),
                                     cmocka_unit_test(what_would_not_be_invariant_is_refused),
                                     cmocka_unit_test(a_draft_token_sees_the_prefix_and_its_ancestors),
                                     cmocka_unit_test(draft_masks_of_every_size),
                                     cmocka_unit_test(more_drafts_than_the_mask_covers_is_a_mistake)};
  return cmocka_run_group_tests(tests, NULL, NULL);
}
