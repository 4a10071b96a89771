// The KV cache, decoding and merging. A workload's unused slots hold NaN, and every check covers the whole cache.
#include <math.h>

#include "tests/support/kernel_test.h"

static ft_error error;

// A page size of 0 makes a dense cache.
static flasht_problem cache_problem(int batch, int64_t q_length, int64_t capacity, const int32_t *lengths,
                                    int page_size) {
  flasht_problem problem = usual_problem(q_length, capacity);
  problem.batch = batch;
  problem.cache_seqlens = lengths;
  problem.page_size = page_size;
  if (page_size) problem.page_table = ANY_VALUES, problem.cache_entries = batch * ft_divide_up(capacity, page_size) + 1;
  return problem;
}

TEST(unused_slots_never_matter) {
  for (int page_size = 0; page_size <= 16; page_size += 16) {
    workload work = make_workload(cache_problem(2, 1, 128, (int32_t[]){1, 48}, page_size), 0);
    run_and_check(&work, "NaN");
    uint16_t with_nan[2 * 2 * 64];
    memcpy(with_nan, work.host[FT_OUT], sizeof with_nan);
    for (ft_tensor_id id = FT_K; id <= FT_V; id++)
      for (size_t i = 0; i < work.elements[id]; i++)
        if (work.host[id][i] == HALF_NAN) work.host[id][i] = 0;
    run_and_check(&work, "zeros");
    assert_memory_equal(with_nan, work.host[FT_OUT], sizeof with_nan);
    free_workload(&work);
  }
}

TEST(appending_up_to_the_capacity) {
  for (int page_size = 0; page_size <= 16; page_size += 16) {
    flasht_problem problem = cache_problem(3, 1, 16, (int32_t[]){14, 13, 0}, page_size);
    problem.new_length = 2;
    problem.k.batch_stride = problem.v.batch_stride = INT64_C(20) * 2 * 64;  // guards between the entries
    workload work = make_workload(problem, 0);
    run_and_check(&work, "full");
    free_workload(&work);
  }
}

TEST(appending_with_no_queries) {
  flasht_problem problem = cache_problem(1, 0, 16, (int32_t[]){3}, 0);
  problem.new_length = 2;
  workload work = make_workload(problem, 0);
  run_and_check(&work, "no queries");
  assert_int_equal(work.appended[FT_V][4 * 2 * 64 + 9], workload_row(&work, FT_NEW_V, 0, 0, 1)[9]);
  free_workload(&work);
}

// A quarter turn for each position takes (x, y) to (-y, x).
TEST(rotary_pairs_and_positions) {
  for (int interleaved = 0; interleaved < 2; interleaved++) {
    flasht_problem problem = cache_problem(1, 1, 4, (int32_t[]){1}, 0);
    problem.new_length = 1;
    problem.rotary_cos = problem.rotary_sin = ANY_VALUES;
    problem.rotary_dim = 4;
    problem.rotary_interleaved = interleaved;
    workload work = make_workload(problem, 0);
    for (int i = 2; i < 4; i++)
      write_number(&work, 0, work.rotary[0], i, 0), write_number(&work, 0, work.rotary[1], i, 1);
    for (int column = 0; column < 5; column++) set_values(&work, FT_NEW_K, 0, column, column + 1);
    run_and_check(&work, "rotary");
    static const double EXPECTED[2][5] = {{-3, -4, 1, 2, 5}, {-2, 1, -4, 3, 5}};
    for (int i = 0; i < 5; i++)
      assert_true(read_number(&work, 0, work.appended[FT_K], 2 * 64 + i) == EXPECTED[interleaved][i]);
    free_workload(&work);
  }
}

TEST(a_left_window_over_pages) {
  flasht_problem problem = cache_problem(1, 300, 4096, (int32_t[]){4096}, 16);
  problem.dtype = FLASHT_FP16;
  problem.heads = 4;
  problem.kv_heads = 2;
  problem.head_dim = 128;
  problem.value_dim = 8;
  problem.window_left = 333;
  workload work = make_workload(problem, 0);
  run_and_check(&work, "window");
  free_workload(&work);
}

// Engines free those pages, and leave anything in them and in the table.
TEST(pages_that_no_row_sees_are_never_read) {
  static const int PAGE_SIZES[] = {1, 16, 24};
  for (int i = 0; i < 12; i++) {
    const int page_size = PAGE_SIZES[i % 3], q_length = i % 2 ? 70 : 1;
    flasht_problem problem = cache_problem(1, q_length, 336, (int32_t[]){330}, page_size);
    *(i < 6 ? &problem.window_left : &problem.chunk) = 50;
    problem.causal = FLASHT_CAUSAL_BOTTOM_RIGHT;
    workload work = make_workload(problem, 0);
    run_and_check(&work, "every page");
    uint16_t *expected = test_malloc(2 * work.elements[FT_OUT]);
    memcpy(expected, work.host[FT_OUT], 2 * work.elements[FT_OUT]);
    const int position = 330 - q_length, first_seen = i < 6 ? position - 50 : position / 50 * 50;
    for (int page = 0; page < first_seen / page_size; page++) {
      for (int cell = 0; cell < page_size * 2 * 64; cell++)
        for (ft_tensor_id id = FT_K; id <= FT_V; id++)
          workload_row(&work, id, work.page_table[page], 0, 0)[cell] = HALF_NAN;
      if (page % 2) work.page_table[page] = -1;
    }
    ASSERT_OK(run_workload(&work, &error));
    assert_memory_equal(expected, work.host[FT_OUT], 2 * work.elements[FT_OUT]);
    assert_int_equal(take_mistakes(), 0);
    test_free(expected);
    free_workload(&work);
  }
}

// No box of the copy engine can end there, so these keys go by strips.
TEST(sequences_that_end_at_the_start_of_the_buffer) {
  static const int32_t FIRST_PAGES[] = {0, 1, 2, 3, 4, 5, 6, 7, 8, 9};
  for (int32_t length = 1; length <= 130; length += 13 + length / 2)
    for (int page_size = 0; page_size <= 16; page_size += 16) {
      flasht_problem problem = cache_problem(1, 2, length < 20 ? 32 : 160, &length, page_size);
      if (page_size) problem.page_table = FIRST_PAGES;
      workload work = make_workload(problem, 0);
      run_and_check(&work, "first rows");
      free_workload(&work);
    }
}

// Float32 cannot hold such an LSE to the precision of a sum.
TEST(splits_keep_their_weights_under_a_huge_bias) {
  flasht_problem problem = usual_problem(4, 700);
  problem.bias.data = ANY_VALUES;
  problem.bias_dtype = FLASHT_FP32;
  problem.splits = 3;
  workload work = make_workload(problem, 0);
  for (size_t i = 0; i < work.elements[FT_BIAS]; i++)
    write_number(&work, FLASHT_FP32, work.host[FT_BIAS], (int64_t)i, -1e30);
  for (int key = 0; key < 700; key++) set_values(&work, FT_V, key, EVERY, key >= 600);
  ASSERT_OK(run_workload(&work, &error));
  for (int row = 0; row < 4; row++) assert_true(fabs(output_at(&work, row, 0) - 1 / 7.0) < 0.001);
  free_workload(&work);
}

TEST(windowed_decoding_of_several_tokens) {
  flasht_problem problem = cache_problem(4, 8, 1300, (int32_t[]){1020, 1024, 1031, 1300}, 16);
  problem.kv_heads = 1;
  problem.head_dim = 256;
  problem.causal = FLASHT_CAUSAL_BOTTOM_RIGHT;
  problem.window_left = 1023;
  workload work = make_workload(problem, 0);
  run_and_check(&work, "window");
  free_workload(&work);
}

TEST(prefill_and_decode_in_one_batch) {
  static const int32_t OFFSETS[] = {0, 1, 141, 141, 143};
  flasht_problem problem = cache_problem(4, 35, 400, (int32_t[]){399, 0, 20, 77}, 16);
  problem.heads = 3;
  problem.kv_heads = 1;
  problem.causal = FLASHT_CAUSAL_BOTTOM_RIGHT;
  problem.cu_seqlens_q = problem.cu_seqlens_k = OFFSETS;
  problem.total_q = problem.total_k = 150;
  problem.rotary_cos = problem.rotary_sin = problem.sinks = ANY_VALUES;
  for (problem.splits = 0; problem.splits <= 3; problem.splits += 3) {
    workload work = make_workload(problem, 0);
    run_and_check(&work, "mixed");
    free_workload(&work);
  }
}

TEST(latent_attention) {
  flasht_problem problem = cache_problem(2, 1, 200, (int32_t[]){200, 77}, 64);
  problem.heads = 16;
  problem.kv_heads = 1;
  problem.head_dim = 576;
  problem.value_dim = 512;
  problem.splits = 2;
  workload work = make_workload(problem, 0);
  run_and_check(&work, "576 and 512");
  free_workload(&work);
  problem = usual_problem(70, 90);
  problem.head_dim = 512;
  work = make_workload(problem, 0);
  run_and_check(&work, "512");
  free_workload(&work);
}

TEST(fixed_splits_do_not_depend_on_the_batch) {
  uint16_t alone[2 * 64];
  for (int batch = 1; batch <= 5; batch += 4) {
    flasht_problem problem = cache_problem(batch, 1, 3000, (int32_t[]){2900, 5, 3000, 0, 700}, 0);
    problem.kv_heads = 1;
    problem.splits = 7;
    workload work = make_workload(problem, 0);
    for (int i = 0; i < 3000 * 64; i++)
      write_number(&work, 0, work.host[FT_K], i, sin(i)), write_number(&work, 0, work.host[FT_V], i, cos(7 * i));
    run_and_check(&work, "seven splits");
    if (batch == 1) memcpy(alone, work.host[FT_OUT], sizeof alone);
    assert_memory_equal(alone, work.host[FT_OUT], sizeof alone);
    free_workload(&work);
  }
}

// The emulator and memcheck see any access outside the buffers, and the emulator any hang.
TEST(bad_indices_stay_in_bounds) {
  static const int32_t GOOD[] = {0, 1, 2, 3}, BAD[] = {-1, INT32_MAX, 101, INT32_MIN, 37};
  for (int i = 0; i < 10; i++) {
    flasht_problem problem = cache_problem(4, 2, 100, GOOD, i % 2 * 16);
    problem.new_length = 2;
    problem.cache_leftpad = i % 4 < 2 ? GOOD : NULL;
    problem.cache_batch_idx = i % 2 ? NULL : GOOD;
    problem.rotary_cos = problem.rotary_sin = ANY_VALUES;
    workload work = make_workload(problem, 0);
    for (int b = 0; b < 4; b++) {
      work.cache_seqlens[b] = BAD[(i + b) % 5];
      if (work.cache_leftpad) work.cache_leftpad[b] = BAD[(i + 2 * b) % 5];
      if (work.cache_batch_idx && b % 2) work.cache_batch_idx[b] = BAD[i / 2];
      for (int page = b % 2; work.page_table && page < 7; page += 2)
        work.page_table[7 * b + page] = BAD[(i + page) % 5];
    }
    ASSERT_OK(run_workload(&work, &error));
    assert_true(take_mistakes());
    free_workload(&work);
  }
}

// Each part sees a stretch of the keys. The last sees none, and the first rows see none in any part.
TEST(merging_gives_the_whole) {
  enum { PARTS = 3 };
  static const int STARTS[PARTS + 1] = {0, 30, 100, 100};
  flasht_problem problem = usual_problem(120, 100);
  problem.mask = (flasht_tensor){ANY_VALUES, 0, FLASHT_AUTO, 0};
  problem.out.row_stride = 200;
  workload parts[PARTS + 1], *whole = &parts[PARTS];
  const void *outs[PARTS];
  const float *lses[PARTS];
  for (int i = 0; i <= PARTS; i++) {
    parts[i] = make_workload(problem, 0);
    for (int cell = 0; cell < 120 * 100; cell++)
      ((uint8_t *)parts[i].host[FT_MASK])[cell] =
          cell >= 500 && (i == PARTS || (cell % 100 >= STARTS[i] && cell % 100 < STARTS[i + 1]));
    run_and_check(&parts[i], "a part");
    if (i < PARTS) outs[i] = parts[i].problem.out.data, lses[i] = parts[i].problem.lse;
  }
  assert_int_equal(gpu.cuMemsetD16(whole->problem.out.data, HALF_NAN, whole->elements[FT_OUT]), 0);
  assert_int_equal(gpu.cuMemsetD16(whole->problem.lse, HALF_NAN, 2 * whole->rows), 0);
  ASSERT_OK(check_status(flasht_merge(&whole->problem, outs, lses, PARTS, NULL), &error) &&
            download_results(whole, &error));
  accuracy found;
  ASSERT_OK(check_accuracy(whole, 1e9, &found, &error));
  assert_int_equal(flasht_merge(&whole->problem, outs, lses, 0, NULL), FLASHT_ERROR_INVALID);
  assert_int_equal(flasht_merge(&parts[0].problem, outs, lses, PARTS, NULL), FLASHT_ERROR_INVALID);
  ASSERT_CONTAINS(flasht_last_error(), "nor the result");
  for (int i = 0; i <= PARTS; i++) free_workload(&parts[i]);
}

int main(int count, char **arguments) {
  start_kernel_tests(count, arguments);
  require_architecture(FIRST_WITH_BF16, ANY_LATER);
  const struct CMUnitTest tests[] = {
      cmocka_unit_test(unused_slots_never_matter),
      cmocka_unit_test(appending_up_to_the_capacity),
      cmocka_unit_test(appending_with_no_queries),
      cmocka_unit_test(rotary_pairs_and_positions),
      cmocka_unit_test(a_left_window_over_pages),
      cmocka_unit_test(pages_that_no_row_sees_are_never_read),
      cmocka_unit_test(sequences_that_end_at_the_start_of_the_buffer),
      cmocka_unit_test(splits_keep_their_weights_under_a_huge_bias),
      cmocka_unit_test(windowed_decoding_of_several_tokens),
      cmocka_unit_test(prefill_and_decode_in_one_batch),
      cmocka_unit_test(latent_attention),
      cmocka_unit_test(fixed_splits_do_not_depend_on_the_batch),
      cmocka_unit_test(bad_indices_stay_in_bounds),
      cmocka_unit_test(merging_gives_the_whole),
  };
  return cmocka_run_group_tests(tests, NULL, NULL);
}
