// 2^x on the FMA pipe, to 1e-4: a cubic in the fraction, times a power of two built from the rest.
constexpr float ROUNDER = 0x1.8p23f + 127;  // adding it leaves the biased exponent in the low bits
constexpr float CUBIC = 0.0550089f, SQUARE = 0.2422110f, LINEAR = 0.6932829f;

DEVICE float within_exponents(float x) {
  x = max_keeping_nan(x, -127.f);
  return ${schedule.max == "frozen" and "min_keeping_nan(x, 128.f)" or "x"};
}

DEVICE float power_in(float whole) { return bits_to_float(float_to_bits(whole) << 23); }

struct Exp {
  static constexpr int CUBICS = ${schedule.exp2_poly};  // of every 8 exponentials

@if layout.by_rows then
  static DEVICE Pair of(Pair x, int index) {
    if (index * CUBICS % 8 >= CUBICS) return {fast_exp2(x.low), fast_exp2(x.high)};
    x = {within_exponents(x.low), within_exponents(x.high)};
    const Pair whole = fma_pairs(x, both(1.f), both(ROUNDER));
    const Pair fraction = fma_pairs(x, both(1.f), fma_pairs(whole, both(-1.f), both(ROUNDER)));
    const Pair inner = fma_pairs(fma_pairs(both(CUBIC), fraction, both(SQUARE)), fraction, both(LINEAR));
    return fma_pairs(fma_pairs(inner, fraction, both(1.f)), {power_in(whole.low), power_in(whole.high)}, both(0.f));
  }
@else
  static DEVICE float of(float x, int index) {
    if (index * CUBICS % 8 >= CUBICS) return fast_exp2(x);
    x = within_exponents(x);
    const float whole = x + ROUNDER, fraction = x - (whole - ROUNDER);
    return fmaf(fmaf(fmaf(CUBIC, fraction, SQUARE), fraction, LINEAR), fraction, 1.f) * power_in(whole);
  }
@end
};
