#include <math.h>

#include "check/half.h"
#include "runtime/flasht.h"
#include "tests/support/testing.h"

TEST(known_values) {
  assert_int_equal(half_encode(FLASHT_FP16, 1), 0x3c00);
  assert_int_equal(half_encode(FLASHT_FP16, 65519), 0x7bff);
  assert_int_equal(half_encode(FLASHT_FP16, 65520), 0x7c00);
  assert_int_equal(half_encode(FLASHT_FP16, -0x1p-24), 0x8001);
  assert_int_equal(half_encode(FLASHT_BF16, -2.5), 0xc020);
  assert_int_equal(half_encode(FLASHT_BF16, INFINITY), 0x7f80);
  assert_true(isnan(half_decode(FLASHT_FP16, HALF_NAN)) && isnan(half_decode(FLASHT_BF16, HALF_NAN)));
}

TEST(every_value_returns_and_ties_go_to_even) {
  for (int dtype = FLASHT_FP16; dtype <= FLASHT_BF16; dtype++)
    for (uint16_t bits = 0; isfinite(half_decode(dtype, bits)); bits++) {
      const double value = half_decode(dtype, bits);
      assert_int_equal(half_encode(dtype, value), bits);
      assert_int_equal(half_encode(dtype, value + half_spacing(dtype, value) / 2), bits + bits % 2);
    }
}

int main(void) {
  const struct CMUnitTest tests[] = {cmocka_unit_test(known_values),
                                     cmocka_unit_test(every_value_returns_and_ties_go_to_even)};
  return cmocka_run_group_tests(tests, NULL, NULL);
}
