// mma.sync. The last lane to arrive multiplies for the whole warp.
#include <string.h>

#include "tests/emulator/machine.h"

static float cut_to_tf32(uint32_t bits) {
  float value = 0;
  bits &= ~UINT32_C(0x1fff);
  memcpy(&value, &bits, sizeof value);
  return value;
}

// The values of one register, which are neighbours along the depth.
static void unpack(const emu_mma_operands *from, uint32_t word, float *to, size_t step) {
  if (from->kind == EMU_MMA_TF32) *to = cut_to_tf32(word);
  else
    for (size_t i = 0; i < 2; i++)
      to[i * step] = decoded_halves[from->kind == EMU_MMA_BF16][(uint16_t)(word >> 16 * i)];
}

static void execute(const emu_mma_operands *const lanes[32]) {
  const int depth = lanes[0]->depth, per_word = lanes[0]->kind == EMU_MMA_TF32 ? 1 : 2, span = 4 * per_word;
  float a[16][16], b[16][8];
  for (int lane = 0; lane < 32; lane++)
    for (int part = 0; part * span < depth; part++) {
      const emu_mma_operands *from = lanes[lane];
      const int k = part * span + lane % 4 * per_word;
      for (int half = 0; half < 2; half++) unpack(from, from->a[2 * part + half], &a[lane / 4 + 8 * half][k], 1);
      unpack(from, from->b[part], &b[k][lane / 4], 8);
    }
  for (int row = 0; row < 16; row++) {
    float product[8] = {0};
    for (int k = 0; k < depth; k++)
      for (int n = 0; n < 8; n++) product[n] += a[row][k] * b[k][n];
    for (int n = 0; n < 8; n++) lanes[row % 8 * 4 + n / 2]->d[row / 8 * 2 + n % 2] += product[n];
  }
}

void emu_mma(const emu_mma_operands *operands) {
  warp *lanes = current->warp;
  lanes->mma_operands[current->index % 32] = operands;
  const bool last = lanes->arrived == 31;
  emu_exchange("mma.sync", 0);
  if (last) execute(lanes->mma_operands);
}
