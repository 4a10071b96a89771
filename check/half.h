// fp16, bf16 and e4m3 on the host. `dtype` is one of enum flasht_dtype.
#ifndef FLASHT_HALF_H
#define FLASHT_HALF_H

#include <stdint.h>

// NaN in both formats, and twice over in float32. Not all ones, which a counter would take for a harmless -1.
enum { HALF_NAN = 0x7fc1 };

// e4m3 has no infinity, and stops at its largest number.
double saturate_e4m3(double value);

// Rounds to nearest, ties to even.
uint16_t half_encode(int dtype, double value);
float half_decode(int dtype, uint16_t bits);

// The distance between neighbouring values near `value`.
double half_spacing(int dtype, double value);

#endif
