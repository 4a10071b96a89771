// 2^x on the FMA pipe, to 1e-4: a cubic in the fraction, times a power of two built from the rest.
DEVICE float polynomial_exp2(float x) {
  x = max_keeping_nan(x, -127.f);
@if schedule.max == "frozen" then
  x = min_keeping_nan(x, 128.f);
@end
  constexpr float ROUNDER = 0x1.8p23f + 127;  // adding it leaves the biased exponent in the low bits
  const float whole = x + ROUNDER, fraction = x - (whole - ROUNDER);
  const float cubic = fmaf(fmaf(fmaf(0.0550089f, fraction, 0.2422110f), fraction, 0.6932829f), fraction, 1.f);
  return cubic * bits_to_float(float_to_bits(whole) << 23);
}

struct Exp {
  static constexpr int CUBICS = ${schedule.exp2_poly};  // of every 8 exponentials

  static DEVICE float of(float x, int index) { return index * CUBICS % 8 < CUBICS ? polynomial_exp2(x) : fast_exp2(x); }
};
