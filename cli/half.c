#include "cli/half.h"

#include <math.h>

#include "runtime/flasht.h"

enum { SIGN = 0x8000 };

static int fraction_bits(int dtype) { return dtype == FLASHT_FP16 ? 10 : 7; }
static int exponent_bias(int dtype) { return dtype == FLASHT_FP16 ? 15 : 127; }
static int infinity_bits(int dtype) { return (2 * exponent_bias(dtype) + 1) << fraction_bits(dtype); }

static int exponent_of(int dtype, double value) {
  const int lowest = 1 - exponent_bias(dtype);
  return value == 0 || ilogb(value) < lowest ? lowest : ilogb(value);
}

double half_spacing(int dtype, double value) { return ldexp(1, exponent_of(dtype, value) - fraction_bits(dtype)); }

uint16_t half_encode(int dtype, double value) {
  if (isnan(value)) return HALF_NAN;
  const int sign = signbit(value) ? SIGN : 0, exponent = exponent_of(dtype, value);
  if (exponent > exponent_bias(dtype)) return (uint16_t)(sign | infinity_bits(dtype));
  // The leading 1 is part of `steps`, so a carry out of the fraction moves into the exponent by itself.
  const int steps = (int)nearbyint(fabs(value) / half_spacing(dtype, value));
  return (uint16_t)(sign | (((exponent + exponent_bias(dtype) - 1) << fraction_bits(dtype)) + steps));
}

float half_decode(int dtype, uint16_t bits) {
  const int magnitude = bits & ~SIGN, exponent = magnitude >> fraction_bits(dtype);
  if (magnitude > infinity_bits(dtype)) return NAN;
  const int above_subnormal = exponent > 0 ? exponent - 1 : 0;
  const int steps = magnitude - (above_subnormal << fraction_bits(dtype));
  const float value = magnitude == infinity_bits(dtype)
                          ? INFINITY
                          : ldexpf((float)steps, above_subnormal + 1 - exponent_bias(dtype) - fraction_bits(dtype));
  return bits & SIGN ? -value : value;
}
