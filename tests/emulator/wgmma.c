// wgmma. Each warp computes its 16 rows as late as is legal, at the wait, and only then reads its registers.
#include <math.h>
#include <string.h>

#include "tests/emulator/machine.h"

enum { DEPTH = 16, MAX_DEPTH = 32, MAX_COLUMNS = 256 };  // e4m3 has two numbers in the place of each 16-bit one

typedef struct {
  uint32_t start, chunk_gap, eight_rows_gap;
} operand;

static operand decode_descriptor(uint64_t descriptor) {
  static const uint64_t FIELDS = 0xc0003fff3fff3fff;
  if (descriptor >> 62 != 1 || descriptor & ~FIELDS)
    fault("the emulator models only descriptors with the 128-byte swizzle, not %#llx", (unsigned long long)descriptor);
  return (operand){(descriptor & 0x3fff) << 4, (descriptor >> 16 & 0x3fff) << 4, (descriptor >> 32 & 0x3fff) << 4};
}

// An e4m3 operand is always K-major. Its odd bytes go DEPTH places further along the depth.
static void decode(const pending_wgmma *work, uint16_t bits, float *to, size_t k_step) {
  if (work->operands.e4m3) to[DEPTH * k_step] = emu_e4m3_to_float((uint8_t)(bits >> 8));
  *to = work->operands.e4m3 ? emu_e4m3_to_float((uint8_t)bits) : decoded_halves[work->operands.bf16][bits];
}

static void read_eight(const pending_wgmma *work, uint32_t unswizzled, float *to, size_t step, size_t k_step) {
  uint16_t bits[8];
  memcpy(bits, read_asynchronously("a wgmma", swizzle_128(unswizzled), work->issued_at), sizeof bits);
  for (size_t i = 0; i < 8; i++) decode(work, bits[i], to + i * step, k_step);
}

static uint32_t row_address(operand from, uint32_t row) {
  return from.start + row / 8 * from.eight_rows_gap + row % 8 * LINE_BYTES;
}

static void read_a(const pending_wgmma *work, float a[16][MAX_DEPTH]) {
  if (!work->operands.a_registers) {
    const operand from = decode_descriptor(work->operands.a_descriptor);
    const bool m_major = work->operands.a_is_m_major;
    const uint32_t top = current->index / 32 % 4 * 16;
    for (uint32_t row = 0; row < 16; row += m_major ? 8 : 1)
      for (uint32_t k = 0; k < DEPTH; k += m_major ? 1 : 8) {
        if (m_major) read_eight(work, row_address(from, k) + 2 * (top + row), &a[row][k], MAX_DEPTH, 1);
        else read_eight(work, row_address(from, top + row) + 2 * k, &a[row][k], 1, 1);
      }
    return;
  }
  for (int lane = 0; lane < 32; lane++)
    for (int i = 0; i < 8; i++) {
      const uint16_t bits = (uint16_t)(work->a_registers[lane][i / 2] >> i % 2 * 16);
      decode(work, bits, &a[lane / 4 + i / 2 % 2 * 8][i / 4 * 8 + lane % 4 * 2 + i % 2], 1);
    }
}

static void read_b(const pending_wgmma *work, float b[MAX_DEPTH][MAX_COLUMNS]) {
  const operand from = decode_descriptor(work->operands.b_descriptor);
  const bool n_major = work->operands.b_is_n_major;
  for (uint32_t n = 0; n < (uint32_t)work->operands.columns; n += n_major ? 8 : 1)
    for (uint32_t k = 0; k < DEPTH; k += n_major ? 1 : 8) {
      if (n_major)
        read_eight(work, row_address(from, k) + n / 64 * from.chunk_gap + n % 64 * 2, &b[k][n], 1, MAX_COLUMNS);
      else read_eight(work, row_address(from, n) + 2 * k, &b[k][n], MAX_COLUMNS, MAX_COLUMNS);
    }
}

static void add_products(const float *a, float b[MAX_DEPTH][MAX_COLUMNS], int columns, float *restrict sums) {
  float product[MAX_COLUMNS];
  memset(product, 0, sizeof(float) * (size_t)columns);
  for (int k = 0; k < DEPTH; k++)
    for (int n = 0; n < columns; n++) product[n] += a[k] * b[k][n];
  for (int n = 0; n < columns; n++) sums[n] += product[n];
}

// The place of the last of the 14 bits that an e4m3 sum keeps.
static float last_place(float largest) {
  return ldexpf(1, largest >= 0x1p-100F && largest < INFINITY ? ilogbf(largest) - 13 : 0);
}

// Every term is cut to the bits that the largest has, and the sum to its own.
static void add_e4m3_products(const float *a, float b[MAX_DEPTH][MAX_COLUMNS], int columns, float *restrict sums) {
  float scale[MAX_COLUMNS], spoiled[MAX_COLUMNS];  // NaN where a term is not finite, and otherwise 0
  int units[MAX_COLUMNS];
  for (int n = 0; n < columns; n++) scale[n] = fabsf(sums[n]), spoiled[n] = 0 * sums[n];
  for (int k = 0; k < MAX_DEPTH; k++)
    for (int n = 0; n < columns; n++) {
      const float size = fabsf(a[k] * b[k][n]);
      scale[n] = size > scale[n] ? size : scale[n];
      spoiled[n] += 0 * size;
    }
  for (int n = 0; n < columns; n++) {
    scale[n] = 1 / last_place(scale[n]);
    units[n] = spoiled[n] == 0 ? (int)(sums[n] * scale[n]) : 0;
  }
  for (int k = 0; k < MAX_DEPTH; k++)
    for (int n = 0; n < columns; n++) units[n] += (int)(spoiled[n] == 0 ? a[k] * b[k][n] * scale[n] : 0);
  for (int n = 0; n < columns; n++) {
    const float place = last_place(fabsf((float)units[n]));
    sums[n] = truncf((float)units[n] / place) * place / scale[n] + spoiled[n];
  }
}

static float *accumulator(const pending_wgmma *work, int row, int n) {
  return &work->d[row % 8 * 4 + n % 8 / 2][n / 8 * 4 + row / 8 * 2 + n % 2];
}

static void execute(const pending_wgmma *work) {
  static float a[16][MAX_DEPTH], b[MAX_DEPTH][MAX_COLUMNS];
  const int columns = work->operands.columns;
  read_a(work, a);
  read_b(work, b);
  for (int row = 0; row < 16; row++) {
    float sums[MAX_COLUMNS];
    for (int n = 0; n < columns; n++) sums[n] = work->operands.accumulate ? *accumulator(work, row, n) : 0;
    (work->operands.e4m3 ? add_e4m3_products : add_products)(a[row], b, columns, sums);
    for (int n = 0; n < columns; n++) *accumulator(work, row, n) = sums[n];
  }
}

void emu_wgmma_fence(void) {
  emu_exchange("wgmma.fence", 0);
  current->wgmma_fenced = true;
}

static bool agree(const emu_wgmma_operands *a, const emu_wgmma_operands *b) {
  return a->a_descriptor == b->a_descriptor && a->b_descriptor == b->b_descriptor && a->columns == b->columns &&
         a->accumulate == b->accumulate;
}

void emu_wgmma(const emu_wgmma_operands *operands) {
  warp *lanes = current->warp;
  const uint32_t number = current->wgmmas_issued++;
  if (!current->wgmma_fenced) fault("a wgmma has no wgmma.fence between it and the last wait");
  if (number - lanes->wgmmas_done >= MAX_WGMMAS) fault("the emulator holds only %d running wgmmas", MAX_WGMMAS);
  pending_wgmma *work = &lanes->wgmmas[number % MAX_WGMMAS];
  if (number == lanes->wgmmas_issued) {
    lanes->wgmmas_issued++;
    work->operands = *operands;
    work->issued_at = event_clock;
    work->group = current->wgmma_groups;
  } else if (!agree(&work->operands, operands)) {
    fault("the lanes of its warp give a wgmma different operands");
  }
  work->d[current->index % 32] = operands->d;
  work->a_registers[current->index % 32] = operands->a_registers;
}

void emu_wgmma_commit(void) { current->wgmma_groups++; }

void emu_wgmma_wait(int still_running) {
  warp *lanes = current->warp;
  // The first lane to leave does the work for all.
  if (emu_exchange("wgmma.wait_group", current->wgmmas_issued)[0] != current->wgmmas_issued)
    fault("the lanes of its warp have issued different numbers of wgmmas");
  for (; lanes->wgmmas_done != current->wgmmas_issued; lanes->wgmmas_done++) {
    const pending_wgmma *work = &lanes->wgmmas[lanes->wgmmas_done % MAX_WGMMAS];
    if (work->group + (uint32_t)still_running >= current->wgmma_groups) break;
    execute(work);
  }
  current->wgmma_fenced = false;
}
