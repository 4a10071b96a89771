// Keys, overrides and launch records.
#include "generator/overrides.h"
#include "runtime/record.h"
#include "tests/support/testing.h"

static ft_error error;

TEST(spellings_that_people_type) {
  static const char *const HOPPER[] = {"sm_90", "sm_90a", "SM_90A",     "sm90",    "90",      "90a",
                                       "9.0",   "9.0a",   "compute_90", "9.0+PTX", "9.0a+ptx"};
  static const char *const NOT_ARCHS[] = {"",       "sm_",  "9",   "9.",     "9.00",
                                          "sm_90b", "9.0+", "-90", "hopper", "99999999999999999999"};
  static const char *const FP16[] = {"fp16", "FP16", "float16", "half", "Half", "f16", "torch.float16"};
  int value = 0;
  for (size_t i = 0; i < FT_COUNT(HOPPER); i++) assert_true(ft_parse_arch(HOPPER[i], &value, &error) && value == 90);
  assert_true(ft_parse_arch("12.0", &value, &error) && value == 120);
  for (size_t i = 0; i < FT_COUNT(NOT_ARCHS); i++)
    ASSERT_REFUSED(ft_parse_arch(NOT_ARCHS[i], &value, &error), FT_INVALID, "sm_90, 90 or 9.0");
  for (size_t i = 0; i < FT_COUNT(FP16); i++) assert_true(ft_parse_dtype(FP16[i], &value, &error) && value == FT_FP16);
  assert_true(ft_parse_dtype("BFloat16", &value, &error) && value == FT_BF16);
  ASSERT_REFUSED(ft_parse_dtype("fp32", &value, &error), FT_UNSUPPORTED, "fp16, bf16 or e4m3");
}

// Packs store these texts.
TEST(keys_leave_out_defaults) {
  const ft_key plain = {.arch = 90, .dtype = FT_BF16, .head_dim = 128, .value_dim = 128},
               full = {90,
                       FT_FORWARD,
                       FT_FP16,
                       192,
                       128,
                       1,
                       FT_SHAPE_DECODE,
                       FT_UNTIMED,
                       {1, 1, 1, 1, 1, 1, 1, 1, 1, 1, 1, 1, 1},
                       {{{0}}}};
  assert_string_equal(ft_format_key(&plain).text, "arch=sm_90 dtype=bf16 head_dim=128");
  assert_string_equal(
      ft_format_key(&full).text,
      "arch=sm_90 dtype=fp16 head_dim=192 value_dim=128 causal=1 window=1 chunk=1 softcap=1 alibi=1 "
      "sinks=1 ragged=1 cache=1 paged=1 dropout=1 mask=1 block_mask=1 bias=1 float_bias=1 shape=decode");
  ft_key merge = full;
  merge.pass = FT_MERGE;
  merge = ft_essential_key(merge);
  assert_string_equal(ft_format_key(&merge).text, "arch=sm_90 dtype=fp16 head_dim=128 pass=merge");
}

TEST(overrides_are_normalized) {
  static const char *const MALFORMED[] = {"max", "=3", "max=", "a=b=c", "max= stages=2", "a=1,,b"};
  ft_overrides result;
  ASSERT_OK(ft_parse_overrides(" Stages = 3,MAX=Lazy\r\n q-stages=1; stages=3,", &result, &error));
  assert_string_equal(result.text, "max=lazy q_stages=1 stages=3");
  ASSERT_OK(ft_parse_overrides(NULL, &result, &error));
  assert_string_equal(result.text, "");
  for (size_t i = 0; i < FT_COUNT(MALFORMED); i++)
    ASSERT_REFUSED(ft_parse_overrides(MALFORMED[i], &result, &error), FT_INVALID, "name=value");
  ASSERT_REFUSED(ft_parse_overrides("stages=3 Stages=2", &result, &error), FT_INVALID, "both 3 and 2");
  ASSERT_REFUSED(ft_parse_overrides("bank_keys=1,024", &result, &error), FT_INVALID, "no comma");
  ASSERT_REFUSED(ft_parse_overrides("max=lazy\xc2\xa0", &result, &error), FT_INVALID, "0xc2 after 'max=lazy'");
  char endless[2000] = "";
  memset(endless, 'a', sizeof endless - 1);
  ASSERT_REFUSED(ft_parse_overrides(endless, &result, &error), FT_INVALID, "over 1023");
}

TEST(overrides_match_whole_pairs) {
  assert_true(ft_pairs_within("", "", ""));
  assert_true(ft_pairs_within("a=1 b=2", "b=2", "c=3 a=1"));
  assert_false(ft_pairs_within("stages=1", "q_stages=1", "stages=16"));
  assert_string_equal(ft_find_pair("q_stages=1 stages=2 z=3", "stages"), "stages=2 z=3");
  assert_null(ft_find_pair("q_stages=1 stages_left=2", "stages"));
}

TEST(a_record_is_read) {
  ft_record record;
  ASSERT_OK(
      ft_parse_record("params bytes=64\nmap tensor=k columns=64 rows=80 swizzle=128\n"
                      "workspace rule=fixed bytes=16\n"
                      "launch entry=a grid=one_if_queued block_m=128 threads=32\n"
                      "launch overlap=1 shared=99 threads=384 block_m=192 grid=persistent entry=b\n",
                      &record, &error));
  assert_int_equal(record.workspace_bytes, 16);
  assert_true(record.boxes[FT_K].rows == 80 && record.boxes[FT_Q].rows == 0);
  assert_int_equal(record.launch_count, 2);
  assert_true(record.launches[0].grid == FT_GRID_ONE_IF_QUEUED && !record.launches[0].overlap);
  const ft_launch *last = &record.launches[1];
  assert_string_equal(last->entry, "b");
  assert_true(last->overlap && last->shared_bytes == 99 && last->threads == 384 && last->block_m == 192);
}

TEST(records_from_later_releases_are_refused) {
#define THRICE(text) text text text
#define LAUNCH "launch entry=a grid=persistent block_m=64 threads=32"
  static const char *const UNKNOWN[] = {LAUNCH " cluster=2",
                                        LAUNCH "\nparams bytes=5000",
                                        LAUNCH "\nworkspace rule=per_row bytes=4",
                                        LAUNCH "\nteleport",
                                        THRICE(THRICE(LAUNCH "\n")),
                                        LAUNCH " when=raining",
                                        "launch entry=a grid=spiral block_m=64 threads=32",
                                        "launch entry=a grid=persistent threads=32",
                                        ""};
  ft_record record;
  for (size_t i = 0; i < FT_COUNT(UNKNOWN); i++)
    ASSERT_REFUSED(ft_parse_record(UNKNOWN[i], &record, &error), FT_PACK, "rebuild the pack");
}

int main(void) {
  const struct CMUnitTest tests[] = {
      cmocka_unit_test(spellings_that_people_type), cmocka_unit_test(keys_leave_out_defaults),
      cmocka_unit_test(overrides_are_normalized),   cmocka_unit_test(overrides_match_whole_pairs),
      cmocka_unit_test(a_record_is_read),           cmocka_unit_test(records_from_later_releases_are_refused),
  };
  return cmocka_run_group_tests(tests, NULL, NULL);
}
