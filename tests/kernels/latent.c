// Latent attention: V is the first columns of K, and the query may be in two parts.
#include <math.h>

#include "tests/support/kernel_test.h"

static ft_error error;

static const char *const FAMILIES[] = {"family=latent", "family=hopper", "family=ampere"};

static flasht_problem latent_problem(int batch, int64_t heads, int64_t q_length, const int32_t *lengths) {
  flasht_problem problem = usual_problem(q_length, 1280);
  problem.batch = batch;
  problem.heads = heads, problem.kv_heads = 1;
  problem.head_dim = 576, problem.value_dim = 512;
  problem.causal = FLASHT_CAUSAL_BOTTOM_RIGHT;
  problem.cache_seqlens = lengths;
  problem.page_table = ANY_VALUES;
  problem.page_size = 64, problem.cache_entries = 20 * (int64_t)batch;
  problem.latent = true;
  problem.qv.data = ANY_VALUES;
  problem.schedule = FAMILIES[0];
  return problem;
}

static void check(flasht_problem problem, const char *label) {
  workload work = make_workload(problem, 0);
  run_and_check(&work, label);
  free_workload(&work);
}

TEST(a_query_in_two_parts_in_every_family) {
  for (size_t i = 0; i < FT_COUNT(FAMILIES); i++) {
    flasht_problem problem = latent_problem(3, 16, 2, (int32_t[]){200, 0, 63});
    problem.qv.head_stride = INT64_C(6) * 512, problem.qv.row_stride = 512, problem.qv.batch_stride = 1024;
    problem.q.head_stride = 192, problem.q.row_stride = INT64_C(16) * 192, problem.q.batch_stride = INT64_C(32) * 192;
    problem.new_length = 2;
    problem.schedule = FAMILIES[i];
    check(problem, "two parts");
  }
}

TEST(splits_and_plans) {
  flasht_problem problem = latent_problem(2, 80, 1, (int32_t[]){1250, 130});
  problem.page_size = 16, problem.cache_entries = 160;
  problem.plan = ANY_VALUES;
  check(problem, "planned");
  problem.splits = 3;
  check(problem, "three splits");
  problem.page_size = 1, problem.cache_entries = 2560;
  check(problem, "pages of one key");
}

// The second warpgroup must follow every move of the maximum.
TEST(a_maximum_that_moves_late) {
  flasht_problem problem = latent_problem(1, 20, 1, (int32_t[]){400});
  problem.qv.data = NULL, problem.page_table = NULL;
  problem.page_size = 0;
  problem.splits = 1;
  workload work = make_workload(problem, 0);
  boost_key(&work, 150, 9);
  set_values(&work, FT_K, 3, 0, 11);
  run_and_check(&work, "late maxima");
  free_workload(&work);
}

TEST(an_e4m3_cache) {
  flasht_problem problem = latent_problem(2, 16, 1, (int32_t[]){300, 70});
  problem.kv_dtype = FLASHT_E4M3;
  problem.k_descale = (flasht_tensor){ANY_VALUES, 1, 0, 0};
  problem.new_length = 1;
  check(problem, "e4m3");
  problem.page_size = 2, problem.cache_entries = 1280;
  check(problem, "e4m3, in pages of two keys");
}

TEST(a_ragged_batch_with_features) {
  static const int32_t OFFSETS[] = {0, 1, 1, 10};
  flasht_problem problem = latent_problem(3, 16, 9, (int32_t[]){500, 9, 140});
  problem.dtype = FLASHT_FP16;
  problem.kv_heads = 2;
  problem.head_dim = 320, problem.value_dim = 256;
  problem.cu_seqlens_q = OFFSETS, problem.total_q = 12;
  problem.window_left = 300;
  problem.softcap = 20;
  problem.sinks = problem.mask.data = ANY_VALUES;
  problem.draft_mask = true;
  problem.schedule = "family=latent block_n=32";
  check(problem, "features");
}

TEST(a_bad_page_spoils_its_own_sequence) {
  workload work = make_workload(latent_problem(2, 16, 1, (int32_t[]){100, 70}), 0);
  work.page_table[1] = 999;
  ASSERT_OK(run_workload(&work, &error));
  assert_int_equal(take_mistakes(), 1 << FLASHT_BAD_PAGE);
  assert_true(isnan(output_at(&work, 0, 0)) && isnan(output_at(&work, 0, 511)));
  assert_true(isfinite(read_number(&work, 0, workload_row(&work, FT_OUT, 1, 0, 0), 511)));
  free_workload(&work);
}

static void assert_refused(flasht_problem problem, const char *cause) {
  assert_int_not_equal(flasht_supported(&problem), FLASHT_OK);
  ASSERT_CONTAINS(flasht_last_error(), cause);
}

TEST(what_is_refused) {
  const flasht_problem usual = latent_problem(1, 16, 1, ANY_VALUES);
  flasht_problem problem = usual;
  problem.latent = false;
  assert_refused(problem, "needs a latent cache");
  problem = usual, problem.head_dim = 512;
  assert_refused(problem, "qv needs a value_dim below head_dim");
  problem = usual, problem.new_length = 1, problem.rotary_cos = problem.rotary_sin = ANY_VALUES;
  assert_refused(problem, "no rotary");
  problem = usual, problem.invariant = true;
  assert_refused(problem, "use family=hopper");
  problem = usual, problem.schedule = "decode=off";
  assert_refused(problem, "qv needs decode=on");
}

int main(int count, char **arguments) {
  start_kernel_tests(count, arguments);
  require_architecture(HOPPER, HOPPER);
  const struct CMUnitTest tests[] = {cmocka_unit_test(a_query_in_two_parts_in_every_family),
                                     cmocka_unit_test(splits_and_plans),
                                     cmocka_unit_test(a_maximum_that_moves_late),
                                     cmocka_unit_test(an_e4m3_cache),
                                     cmocka_unit_test(a_ragged_batch_with_features),
                                     cmocka_unit_test(a_bad_page_spoils_its_own_sequence),
                                     cmocka_unit_test(what_is_refused)};
  return cmocka_run_group_tests(tests, NULL, NULL);
}
