// fp16, bf16 and e4m3, converted as cvt does it.
#include <math.h>

#include "check/half.h"
#include "runtime/flasht.h"
#include "tests/emulator/machine.h"

enum { CANONICAL_NAN = 0x7fff };

float decoded_halves[2][1 << 16];
static float decoded_bytes[1 << 8];

__attribute__((constructor)) static void decode_all(void) {
  for (int bits = 0; bits < 1 << 8; bits++) decoded_bytes[bits] = half_decode(FLASHT_E4M3, (uint16_t)bits);
  for (int bits = 0; bits < 1 << 16; bits++) {
    decoded_halves[0][bits] = half_decode(FLASHT_FP16, (uint16_t)bits);
    decoded_halves[1][bits] = half_decode(FLASHT_BF16, (uint16_t)bits);
  }
}

float emu_to_float(bool bf16, uint16_t bits) { return decoded_halves[bf16][bits]; }

uint16_t emu_from_float(bool bf16, double value) {
  return isnan(value) ? CANONICAL_NAN : half_encode(bf16 ? FLASHT_BF16 : FLASHT_FP16, value);
}

float emu_e4m3_to_float(uint8_t bits) { return decoded_bytes[bits]; }

uint8_t emu_e4m3_from_float(float value) { return (uint8_t)half_encode(FLASHT_E4M3, value); }
