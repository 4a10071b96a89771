#include "check/half.h"

#include <math.h>

#include "runtime/flasht.h"

enum { E4M3_NAN = 0x7f, E4M3_LARGEST = 448 };

double saturate_e4m3(double value) { return fmax(fmin(value, E4M3_LARGEST), -E4M3_LARGEST); }

static int sign_bit(int dtype) { return dtype == FLASHT_E4M3 ? 0x80 : 0x8000; }
static int fraction_bits(int dtype) { return dtype == FLASHT_E4M3 ? 3 : dtype == FLASHT_FP16 ? 10 : 7; }
static int exponent_bias(int dtype) { return dtype == FLASHT_E4M3 ? 7 : dtype == FLASHT_FP16 ? 15 : 127; }
static int infinity_bits(int dtype) { return (2 * exponent_bias(dtype) + 1) << fraction_bits(dtype); }

static int exponent_of(int dtype, double value) {
  const int lowest = 1 - exponent_bias(dtype);
  return value == 0 || ilogb(value) < lowest ? lowest : ilogb(value);
}

double half_spacing(int dtype, double value) { return ldexp(1, exponent_of(dtype, value) - fraction_bits(dtype)); }

uint16_t half_encode(int dtype, double value) {
  if (isnan(value)) return dtype == FLASHT_E4M3 ? E4M3_NAN : HALF_NAN;
  if (dtype == FLASHT_E4M3) value = saturate_e4m3(value);
  const int sign = signbit(value) ? sign_bit(dtype) : 0, exponent = exponent_of(dtype, value);
  if (dtype != FLASHT_E4M3 && exponent > exponent_bias(dtype)) return (uint16_t)(sign | infinity_bits(dtype));
  // The leading 1 is part of `steps`, so a carry out of the fraction moves into the exponent by itself.
  const int steps = (int)nearbyint(fabs(value) / half_spacing(dtype, value));
  return (uint16_t)(sign | (((exponent + exponent_bias(dtype) - 1) << fraction_bits(dtype)) + steps));
}

float half_decode(int dtype, uint16_t bits) {
  const int magnitude = bits & ~sign_bit(dtype), exponent = magnitude >> fraction_bits(dtype);
  if (dtype == FLASHT_E4M3 ? magnitude == E4M3_NAN : magnitude > infinity_bits(dtype)) return NAN;
  const int above_subnormal = exponent > 0 ? exponent - 1 : 0;
  const int steps = magnitude - (above_subnormal << fraction_bits(dtype));
  const float value = magnitude == infinity_bits(dtype) && dtype != FLASHT_E4M3
                          ? INFINITY
                          : ldexpf((float)steps, above_subnormal + 1 - exponent_bias(dtype) - fraction_bits(dtype));
  return bits & sign_bit(dtype) ? -value : value;
}
