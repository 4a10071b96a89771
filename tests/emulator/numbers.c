// fp16 and bf16, converted as cvt does it.
#include <math.h>

#include "cli/half.h"
#include "runtime/flasht.h"
#include "tests/emulator/machine.h"

enum { CANONICAL_NAN = 0x7fff };

float decoded_halves[2][1 << 16];

__attribute__((constructor)) static void decode_all(void) {
  for (int bits = 0; bits < 1 << 16; bits++) {
    decoded_halves[0][bits] = half_decode(FLASHT_FP16, (uint16_t)bits);
    decoded_halves[1][bits] = half_decode(FLASHT_BF16, (uint16_t)bits);
  }
}

float emu_to_float(bool bf16, uint16_t bits) { return decoded_halves[bf16][bits]; }

uint16_t emu_from_float(bool bf16, double value) {
  return isnan(value) ? CANONICAL_NAN : half_encode(bf16 ? FLASHT_BF16 : FLASHT_FP16, value);
}
