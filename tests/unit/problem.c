#include <math.h>

#include "runtime/problem.h"
#include "runtime/tensors.h"
#include "tests/support/testing.h"

static ft_error error;
static flasht_problem resolved;
static _Alignas(16) char memory[64];

static flasht_problem valid_problem(void) {
  flasht_problem problem;
  flasht_problem_init(&problem);
  problem.dtype = FLASHT_FP16;
  problem.batch = 2;
  problem.heads = 6;
  problem.q_length = problem.kv_length = 100;
  problem.head_dim = 64;
  return problem;
}

#define ASSERT_CHANGE_REFUSED(change, kind, part)                                \
  do {                                                                           \
    flasht_problem problem = valid_problem();                                    \
    (change);                                                                    \
    ASSERT_REFUSED(ft_resolve_problem(&problem, &resolved, &error), kind, part); \
  } while (0)

TEST(defaults) {
  flasht_problem problem = valid_problem();
  problem.kv_heads = 2;
  problem.kv_length = FLASHT_AUTO;
  problem.value_dim = 32;
  ASSERT_OK(ft_resolve_problem(&problem, &resolved, &error));
  assert_true(resolved.kv_length == 100 && resolved.scale == 0.125);
  assert_true(resolved.q.head_stride == 64 && resolved.q.row_stride == 384 && resolved.q.batch_stride == 38400);
  assert_true(resolved.v.head_stride == 32 && resolved.v.row_stride == 64 && resolved.v.batch_stride == 6400);
  problem.scale = 0;
  ASSERT_OK(ft_resolve_problem(&problem, &resolved, &error));
  assert_true(resolved.scale == 0);
}

TEST(inconsistent_problems) {
  ASSERT_CHANGE_REFUSED(problem.dtype = 0, FT_UNSUPPORTED, "FLASHT_FP16");
  ASSERT_CHANGE_REFUSED(problem.causal = 3, FT_INVALID, "causal is 3");
  ASSERT_CHANGE_REFUSED(problem.batch = -1, FT_INVALID, "batch is -1");
  ASSERT_CHANGE_REFUSED(problem.kv_length = INT64_MAX, FT_INVALID, "kv_length");
  ASSERT_CHANGE_REFUSED(problem.kv_heads = 4, FT_INVALID, "multiple of kv_heads (4)");
  ASSERT_CHANGE_REFUSED(problem.kv_heads = 0, FT_INVALID, "multiple of kv_heads (0)");
  ASSERT_CHANGE_REFUSED(problem.head_dim = 0, FT_INVALID, "head_dim is 0");
  ASSERT_CHANGE_REFUSED(problem.head_dim = 100, FT_UNSUPPORTED, "pad with zeros");
  ASSERT_CHANGE_REFUSED(problem.value_dim = 520, FT_UNSUPPORTED, "value_dim is 520");
  ASSERT_CHANGE_REFUSED(problem.scale = NAN, FT_INVALID, "finite");
  ASSERT_CHANGE_REFUSED(problem.scale = -1e39, FT_INVALID, "finite");
  ASSERT_CHANGE_REFUSED(problem.softcap = -1, FT_INVALID, "softcap is -1");
  ASSERT_CHANGE_REFUSED(problem.softcap = NAN, FT_INVALID, "softcap");
  ASSERT_CHANGE_REFUSED(problem.chunk = -1, FT_INVALID, "chunk is -1");
  ASSERT_CHANGE_REFUSED(problem.alibi_batch_stride = -6, FT_INVALID, "alibi_batch_stride");
  ASSERT_CHANGE_REFUSED(problem.cu_seqlens_k = (void *)memory, FT_INVALID, "both cu_seqlens_q and cu_seqlens_k");
  ASSERT_CHANGE_REFUSED(problem.cu_seqlens_q = problem.cu_seqlens_k = (void *)memory, FT_INVALID, "total_q");
  ASSERT_CHANGE_REFUSED(problem.seqused_k = (void *)memory, FT_UNSUPPORTED, "use cache_seqlens");
  ASSERT_CHANGE_REFUSED(problem.device = -1, FT_INVALID, "FLASHT_AUTO");
  ASSERT_CHANGE_REFUSED(problem.batch = problem.heads = problem.q_length = 1000000000, FT_UNSUPPORTED,
                        "split the batch");
}

TEST(inconsistent_masks_and_caches) {
  void *const any = memory;
  ASSERT_CHANGE_REFUSED(problem.dropout = 1.5, FT_INVALID, "dropout is 1.5");
  ASSERT_CHANGE_REFUSED(problem.dropout = NAN, FT_INVALID, "dropout");
  ASSERT_CHANGE_REFUSED(problem.splits = 257, FT_INVALID, "splits is 257");
  ASSERT_CHANGE_REFUSED(problem.pass = 9, FT_UNSUPPORTED, "pass is 9");
  ASSERT_CHANGE_REFUSED(problem.block_mask_keys = 0, FT_INVALID, "block_mask_keys is 0");
  ASSERT_CHANGE_REFUSED(problem.bias_dtype = FLASHT_BF16, FT_UNSUPPORTED, "bias_dtype");
  ASSERT_CHANGE_REFUSED(problem.bias.data = memory + 1, FT_INVALID, "not aligned to 2");
  ASSERT_CHANGE_REFUSED((problem.mask.data = any, problem.mask.row_stride = -1), FT_INVALID, "mask.row_stride");
  ASSERT_CHANGE_REFUSED(problem.page_size = 16, FT_INVALID, "no page_table");
  ASSERT_CHANGE_REFUSED(problem.page_table = any, FT_INVALID, "needs cache_entries");
  ASSERT_CHANGE_REFUSED((problem.page_table = any, problem.cache_entries = 4), FT_INVALID, "page_size is 0");
  ASSERT_CHANGE_REFUSED(problem.page_table = problem.cache_batch_idx = any, FT_INVALID, "does not go with pages");
  ASSERT_CHANGE_REFUSED((problem.cache_seqlens = any, problem.cache_entries = 1), FT_INVALID,
                        "1 entries for a batch of 2");
  ASSERT_CHANGE_REFUSED(problem.new_length = 1, FT_INVALID, "need cache_seqlens");
  ASSERT_CHANGE_REFUSED(problem.new_k.data = any, FT_INVALID, "new_length");
  ASSERT_CHANGE_REFUSED(problem.rotary_cos = any, FT_INVALID, "both rotary_cos and rotary_sin");
  ASSERT_CHANGE_REFUSED(problem.rotary_cos = problem.rotary_sin = any, FT_INVALID, "there are none");
#define APPENDING problem.cache_seqlens = any, problem.new_length = 1, problem.rotary_cos = problem.rotary_sin = any
  ASSERT_CHANGE_REFUSED((APPENDING, problem.rotary_dim = 7), FT_INVALID, "must be even");
  ASSERT_CHANGE_REFUSED((APPENDING, problem.rotary_dim = 66), FT_INVALID, "from 2 to 64");
  ASSERT_CHANGE_REFUSED((APPENDING, problem.rotary_length = 99), FT_INVALID, "have 99 positions");
  ASSERT_CHANGE_REFUSED((APPENDING, problem.new_length = 101), FT_INVALID, "101 new keys cannot fit the 100 slots");
  ASSERT_CHANGE_REFUSED((problem.page_table = any, problem.kv_length = FLASHT_AUTO), FT_INVALID, "needs kv_length");
  ASSERT_CHANGE_REFUSED((problem.cache_seqlens = any, problem.kv_length = FLASHT_AUTO), FT_INVALID, "needs kv_length");
#define BACKWARD problem.pass = FLASHT_BACKWARD
  ASSERT_CHANGE_REFUSED((BACKWARD, problem.cache_seqlens = any), FT_UNSUPPORTED, "no backward pass");
  ASSERT_CHANGE_REFUSED(problem.sm_margin = -1, FT_INVALID, "sm_margin is -1");
  ASSERT_CHANGE_REFUSED((BACKWARD, problem.d_bias.data = any), FT_INVALID, "there is no bias");
  ASSERT_CHANGE_REFUSED((BACKWARD, problem.d_sinks = any), FT_INVALID, "there are no sinks");
  ASSERT_CHANGE_REFUSED((BACKWARD, problem.d_k.head_stride = 0), FT_INVALID, "d_k's strides");
  ASSERT_CHANGE_REFUSED((BACKWARD, problem.bias.data = problem.d_bias.data = any, problem.d_bias.head_stride = 0,
                         problem.deterministic = 1),
                        FT_INVALID, "d_bias's strides");
  ASSERT_CHANGE_REFUSED((APPENDING, problem.k.batch_stride = 0), FT_INVALID, "overlap");
}

TEST(unusable_memory) {
  ASSERT_CHANGE_REFUSED(problem.v = (flasht_tensor){.data = memory}, FT_INVALID, "v's strides are all 0");
  ASSERT_CHANGE_REFUSED(problem.k.data = memory + 2, FT_INVALID, "not aligned to 16");
  ASSERT_CHANGE_REFUSED(problem.lse = (void *)(memory + 2), FT_INVALID, "lse");
  ASSERT_CHANGE_REFUSED(problem.v.row_stride = 388, FT_INVALID, "v.row_stride is 388");
  ASSERT_CHANGE_REFUSED(problem.q.batch_stride = -38400, FT_INVALID, "q.batch_stride");
  ASSERT_CHANGE_REFUSED(problem.q.batch_stride = INT64_C(1) << 39, FT_INVALID, "2^40");
  ASSERT_CHANGE_REFUSED(problem.out.batch_stride = 0, FT_INVALID, "overlap");
  ASSERT_CHANGE_REFUSED(problem.out.head_stride = 56, FT_INVALID, "overlap");
  ASSERT_CHANGE_REFUSED(problem.out.row_stride = 64, FT_INVALID, "overlap");
}

TEST(unused_strides_may_hold_anything) {
  flasht_problem problem = valid_problem();
  problem.batch = 1;
  problem.q.batch_stride = -3;
  problem.out.batch_stride = 0;
  ASSERT_OK(ft_resolve_problem(&problem, &resolved, &error));
}

TEST(structs_from_other_releases) {
  struct {
    flasht_problem known;
    int64_t added;
  } later = {.added = 5};
  flasht_problem_init_sized(&later.known, sizeof later);
  assert_int_equal(later.added, 0);
  later.known = valid_problem();
  later.known.size = sizeof later;
  ASSERT_OK(ft_resolve_problem(&later.known, &resolved, &error));
  later.added = 1;
  ASSERT_REFUSED(ft_resolve_problem(&later.known, &resolved, &error), FT_UNSUPPORTED, "upgrade");

  flasht_problem earlier = valid_problem();
  earlier.size = offsetof(flasht_problem, window_left);
  earlier.window_left = earlier.window_right = 7;  // past its end
  ASSERT_OK(ft_resolve_problem(&earlier, &resolved, &error));
  assert_true(resolved.window_left < 0 && resolved.window_right < 0);
  ASSERT_CHANGE_REFUSED(problem.size = 0, FT_INVALID, "flasht_problem_init");
}

TEST(what_the_backward_pass_only_reads_may_share_memory) {
  flasht_problem problem = valid_problem();
  problem.pass = FLASHT_BACKWARD;
  problem.q.data = problem.k.data = problem.v.data = problem.out.data = problem.d_out.data = memory;
  problem.d_q.data = memory + 16, problem.d_k.data = memory + 32, problem.d_v.data = memory + 48;
  problem.lse = (float *)memory;
  problem.out.batch_stride = 0;
  ASSERT_OK(ft_resolve_problem(&problem, &resolved, &error));
  ASSERT_OK(ft_require_pointers(&resolved, &error));
  resolved.out.data = resolved.d_q.data;
  ASSERT_REFUSED(ft_require_pointers(&resolved, &error), FT_INVALID, "d_q is the same memory as out");
}

TEST(calls_that_never_reach_the_driver) {
  flasht_problem problem = valid_problem();
  assert_int_equal(flasht_forward(&problem, NULL, 0, NULL), FLASHT_ERROR_INVALID);
  ASSERT_CONTAINS(flasht_last_error(), "q.data is NULL");
  problem.out.data = problem.q.data = memory;
  assert_int_equal(flasht_forward(&problem, NULL, 0, NULL), FLASHT_ERROR_INVALID);
  ASSERT_CONTAINS(flasht_last_error(), "out is the same memory as q");
  problem.q_length = 0;
  assert_int_equal(flasht_forward(&problem, NULL, 0, NULL), FLASHT_OK);
  assert_int_equal(flasht_supported(NULL), FLASHT_ERROR_INVALID);
  assert_int_equal(flasht_add_pack(NULL), FLASHT_ERROR_INVALID);
  assert_string_equal(flasht_status_name(FLASHT_ERROR_PACK), "FLASHT_ERROR_PACK");
  assert_string_equal(flasht_status_name((flasht_status)99), "unknown status");
}

int main(void) {
  const struct CMUnitTest tests[] = {
      cmocka_unit_test(defaults),
      cmocka_unit_test(inconsistent_problems),
      cmocka_unit_test(inconsistent_masks_and_caches),
      cmocka_unit_test(unusable_memory),
      cmocka_unit_test(unused_strides_may_hold_anything),
      cmocka_unit_test(structs_from_other_releases),
      cmocka_unit_test(what_the_backward_pass_only_reads_may_share_memory),
      cmocka_unit_test(calls_that_never_reach_the_driver),
  };
  return cmocka_run_group_tests(tests, NULL, NULL);
}
