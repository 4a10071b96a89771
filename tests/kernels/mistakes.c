// Mistakes that only the device can see: that sequence's results are NaN, its cache stays, and the others are right.
#include <math.h>

#include "tests/support/kernel_test.h"

enum { BATCH = 3, BAD = 1, CAPACITY = 208, PAGE_SIZE = 16, PAGES = CAPACITY / PAGE_SIZE };

static ft_error error;

static uint16_t *copy_of(const workload *work, ft_tensor_id id, const uint16_t *values) {
  return values ? memcpy(test_malloc(2 * work->elements[id] + 1), values, 2 * work->elements[id]) : NULL;
}

// What a sound run leaves, but for the keys that the sequence would have appended.
static uint16_t *cache_without(const workload *work, ft_tensor_id id, const sequence_view *sequence) {
  uint16_t *cache = copy_of(work, id, work->appended[id]);
  for (int64_t key = 0; cache && key < sequence->new_length; key++)
    for (int64_t head = 0; head < work->problem.kv_heads; head++) {
      const size_t at = key_offset(work, id, sequence, head, sequence->cached - sequence->kv_start + key);
      memcpy(cache + at, work->host[id] + at, 2 * (size_t)work->problem.head_dim);
    }
  return cache;
}

static void check_rows(const workload *work, ft_tensor_id id, const uint16_t *sound, const sequence_view *sequence,
                       bool spoiled) {
  const bool of_keys = id == FT_D_K || id == FT_D_V;
  const int64_t first = of_keys ? sequence->kv_start : sequence->q_start;
  for (int64_t head = 0; head < ft_extent_of(&work->problem, id).heads; head++)
    for (int64_t row = first; row < first + (of_keys ? sequence->problem.kv_length : sequence->problem.q_length);
         row++) {
      const uint16_t *values = workload_row(work, id, sequence->q_batch, head, row);
      if (!spoiled) assert_memory_equal(values, sound + (values - work->host[id]), 2 * 64);
      for (int column = 0; spoiled && column < 64; column++) assert_true(isnan(read_number(work, 0, values, column)));
      const int64_t lse =
          (sequence->q_batch * work->problem.heads + head) * ft_extent_of(&work->problem, FT_Q).rows + row;
      if (id == FT_OUT) assert_int_equal(isnan(work->lse[lse]) != 0, spoiled);
    }
}

// Runs soundly, and again with `value` at `place`. That must spoil the sequences from `first` to `last`.
static void check_mistake(workload *work, int32_t *place, int32_t value, int kind, int first, int last) {
  static const ft_tensor_id RESULTS[] = {FT_OUT, FT_D_Q, FT_D_K, FT_D_V};
  run_and_check(work, "with no mistake");
  sequence_view sequences[BATCH];
  for (int i = 0; i < BATCH; i++) sequences[i] = view_sequence(work, i);
  uint16_t *sound[FT_COUNT(RESULTS)];
  for (size_t i = 0; i < FT_COUNT(RESULTS); i++) sound[i] = copy_of(work, RESULTS[i], work->host[RESULTS[i]]);
  uint16_t *caches[] = {cache_without(work, FT_K, &sequences[first]), cache_without(work, FT_V, &sequences[first])};

  const int32_t good = *place;
  *place = value;
  ASSERT_OK(run_workload(work, &error));
  *place = good;

  flasht_mistake mistake;
  assert_int_equal(flasht_check(&mistake), FLASHT_ERROR_INVALID);
  assert_int_equal(mistake.kind, kind);
  assert_in_range(mistake.sequence, first, last);
  ASSERT_CONTAINS(flasht_last_error(), "gave NaN: it");
  assert_int_equal(flasht_check(&mistake), FLASHT_OK);
  for (size_t i = 0; i < FT_COUNT(RESULTS); i++) {
    for (int b = 0; sound[i] && b < BATCH; b++)
      check_rows(work, RESULTS[i], sound[i], &sequences[b], b >= first && b <= last);
    if (sound[i]) test_free(sound[i]);
  }
  for (int i = 0; i < 2 && caches[i]; i++) {
    assert_memory_equal(caches[i], work->appended[FT_K + i], 2 * work->elements[FT_K + i]);
    test_free(caches[i]);
  }
}

enum style { DECODE, SPLIT_DECODE, PREFILL, MIXED, STYLES };

static workload cache_workload(enum style style, bool paged, bool appends) {
  static const int32_t LENGTHS[] = {40, 100, 7}, ENTRIES[] = {2, 0, 1}, PADDING[] = {0, 3, 0},
                       OFFSETS[] = {0, 1, 71, 73};
  flasht_problem problem = usual_problem(style == PREFILL ? 70 : 2, CAPACITY);
  problem.batch = BATCH;
  problem.causal = FLASHT_CAUSAL_BOTTOM_RIGHT;
  problem.splits = style == SPLIT_DECODE ? 2 : 1;
  problem.cache_seqlens = LENGTHS;
  if (appends) problem.rotary_seqlens = LENGTHS, problem.rotary_cos = problem.rotary_sin = ANY_VALUES;
  if (style == MIXED) problem = with_offsets(problem, BATCH, OFFSETS, OFFSETS);
  else problem.new_length = problem.q_length;
  if (!appends) problem.cu_seqlens_k = NULL, problem.new_length = problem.total_k = 0;
  if (paged)
    problem.page_table = ANY_VALUES, problem.page_size = PAGE_SIZE, problem.cache_entries = (int64_t)BATCH * PAGES;
  else problem.cache_batch_idx = ENTRIES, problem.cache_leftpad = PADDING;
  return make_workload(problem, 0);
}

static void check_cache_mistake(workload *work, int32_t *place, int32_t value, int kind) {
  check_mistake(work, place, value, kind, BAD, BAD);
}

TEST(lengths_and_positions) {
  for (int i = 0; i < 2 * STYLES; i++) {
    workload work = cache_workload((enum style)(i / 2), i % 2, true);
    check_cache_mistake(&work, work.cache_seqlens + BAD, i < STYLES ? CAPACITY + 1 : -1, FLASHT_BAD_CACHE_LENGTH);
    check_cache_mistake(&work, work.cache_seqlens + BAD, CAPACITY - 1, FLASHT_CACHE_FULL);
    check_cache_mistake(&work, work.rotary_seqlens + BAD, i < STYLES ? CAPACITY - 1 : -1, FLASHT_BAD_ROTARY_POSITION);
    free_workload(&work);
  }
}

TEST(entries_and_padding) {
  for (enum style style = 0; style < STYLES; style++) {
    workload work = cache_workload(style, false, true);
    check_cache_mistake(&work, work.cache_batch_idx + BAD, style % 2 ? BATCH : -1, FLASHT_BAD_BATCH_INDEX);
    check_cache_mistake(&work, work.cache_leftpad + BAD, style % 2 ? 171 : -1, FLASHT_BAD_LEFTPAD);
    free_workload(&work);
  }
}

// In a page that is only read, and in the last, which the first rows of a prefill do not see. A call that appends
// nothing checks its pages beside the main kernel.
TEST(pages) {
  for (int i = 0; i < 2 * STYLES; i++) {
    workload work = cache_workload((enum style)(i / 2), true, i % 2);
    int32_t *pages = work.page_table + (ptrdiff_t)BAD * PAGES;
    const int64_t last = (view_sequence(&work, BAD).problem.kv_length - 1) / PAGE_SIZE;
    check_cache_mistake(&work, pages, -1, FLASHT_BAD_PAGE);
    check_cache_mistake(&work, pages + last, BATCH * PAGES, FLASHT_BAD_PAGE);
    pages[last + 1] = -1;
    run_and_check(&work, "a page past the length");
    free_workload(&work);
  }
}

TEST(an_append_with_no_queries) {
  flasht_problem problem = usual_problem(0, CAPACITY);
  problem.batch = BATCH;
  problem.new_length = 20;
  problem.cache_seqlens = (int32_t[]){0, 10, 20};
  problem.page_table = ANY_VALUES, problem.page_size = PAGE_SIZE, problem.cache_entries = (int64_t)BATCH * PAGES;
  workload work = make_workload(problem, 0);
  check_cache_mistake(&work, work.page_table + (ptrdiff_t)BAD * PAGES + 1, -1, FLASHT_BAD_PAGE);
  free_workload(&work);
}

static workload ragged_workload(int pass, bool masked) {
  static const int32_t OFFSETS[] = {0, 70, 210, 260}, USED[] = {70, 100, 50};
  flasht_problem problem = with_offsets(usual_problem(100, 100), BATCH, OFFSETS, OFFSETS);
  problem.pass = pass;
  problem.deterministic = pass == FLASHT_BACKWARD;
  problem.seqused_q = problem.seqused_k = USED;
  if (masked) problem.mask = (flasht_tensor){ANY_VALUES, 0, FLASHT_AUTO, 0};
  return make_workload(problem, 0);
}

TEST(offsets_and_used_rows) {
  for (int i = 0; i < 4; i++) {
    workload work = ragged_workload(i / 2, false);
    check_mistake(&work, work.used[i % 2] + BAD, i % 3 ? 141 : -1, FLASHT_BAD_SEQUSED, BAD, BAD);
    check_mistake(&work, work.offsets[i % 2] + BATCH, 261, FLASHT_BAD_OFFSETS, 2, 2);
    check_mistake(&work, work.offsets[i % 2] + 2, i % 3 ? 60 : 9999, FLASHT_BAD_OFFSETS, 1, 2);
    free_workload(&work);
  }
}

TEST(a_sequence_longer_than_its_mask) {
  for (int i = 0; i < 4; i++) {
    workload work = ragged_workload(i / 2, true);
    check_mistake(&work, work.used[i % 2] + BAD, 101, FLASHT_LONGER_THAN_MASK, BAD, BAD);
    free_workload(&work);
  }
}

TEST(a_mask_that_all_rows_share_covers_any_number_of_them) {
  static const int32_t QUERIES[] = {0, 5, 305}, KEYS[] = {0, 40, 90};
  flasht_problem problem = with_offsets(usual_problem(10, 50), 2, QUERIES, KEYS);
  problem.mask = (flasht_tensor){ANY_VALUES, FLASHT_AUTO, 0, 0};
  workload work = make_workload(problem, 0);
  run_and_check(&work, "a mask by key");
  free_workload(&work);
}

int main(int count, char **arguments) {
  start_kernel_tests(count, arguments);
  require_architecture(FIRST_WITH_BF16, ANY_LATER);
  const struct CMUnitTest tests[] = {
      cmocka_unit_test(lengths_and_positions),
      cmocka_unit_test(entries_and_padding),
      cmocka_unit_test(pages),
      cmocka_unit_test(an_append_with_no_queries),
      cmocka_unit_test(offsets_and_used_rows),
      cmocka_unit_test(a_sequence_longer_than_its_mask),
      cmocka_unit_test(a_mask_that_all_rows_share_covers_any_number_of_them),
  };
  return cmocka_run_group_tests(tests, NULL, NULL);
}
