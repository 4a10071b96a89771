// tcgen05.mma and its commits. They run in order, some time after their issue, and only then read their operands.
#include <string.h>

#include "tests/emulator/machine.h"

enum { DEPTH_BYTES = 32, MAX_DEPTH = 32, MAX_COLUMNS = 256 };

typedef struct {
  uint32_t rows, columns, element_bytes;
  bool a_is_bf16, b_is_bf16, a_is_m_major, b_is_n_major;
} shape;

static uint32_t field(uint64_t descriptor, int first, int bits) {
  return (uint32_t)(descriptor >> first) & ((1U << bits) - 1);
}

static shape decode_instruction(const emu_tensor_operands *operands) {
  const uint32_t word = operands->instruction, a_type = field(word, 7, 3), b_type = field(word, 10, 3);
  const shape found = {
      16 * field(word, 24, 5), 8 * field(word, 17, 6), operands->is_narrow ? 1 : 2, a_type == 1, b_type == 1,
      field(word, 15, 1),      field(word, 16, 1)};
  const bool types_are_modelled = field(word, 4, 2) == 1 && a_type == b_type && a_type <= !operands->is_narrow;
  if (!types_are_modelled || word & 0xe080604f)
    fault("the emulator does not model the instruction descriptor %#x", word);
  if ((found.rows != 64 && found.rows != 128) || found.columns == 0 || found.columns > MAX_COLUMNS ||
      found.columns % (found.rows / 8) != 0)
    fault("an MMA of %u x %u is illegal", found.rows, found.columns);
  if (operands->a_is_in_tensor_memory && found.a_is_m_major) fault("an A in tensor memory must be K-major");
  return found;
}

uint32_t emu_operand_address(uint64_t descriptor, bool is_k_major, uint32_t element_bytes, uint32_t row, uint32_t k) {
  const uint32_t swizzle = field(descriptor, 61, 3), width = 256 >> swizzle / 2;
  const uint32_t leading = 16 * field(descriptor, 16, 14), stride = 16 * field(descriptor, 32, 14);
  const uint32_t across = row * element_bytes;
  const uint32_t address = 16 * field(descriptor, 0, 14) +
                           (is_k_major ? row / 8 * stride + row % 8 * width + k * element_bytes
                                       : across / width * leading + across % width + k / 8 * stride + k % 8 * width);
  return address ^ (address >> 7 & (width / 16 - 1)) << 4;
}

static void check_descriptor(uint64_t descriptor) {
  static const uint64_t FREE_FIELDS = 0xc0003fff3fff3fff, VERSION = UINT64_C(1) << 46;
  if ((descriptor & ~FREE_FIELDS) != VERSION || descriptor >> 62 == 0)
    fault("the emulator models only swizzled descriptors of version 1, not %#llx", (unsigned long long)descriptor);
}

static float decode(const void *elements, uint32_t index, uint32_t element_bytes, bool bf16) {
  if (element_bytes == 1) return emu_e4m3_to_float(((const uint8_t *)elements)[index]);
  uint16_t bits;
  memcpy(&bits, (const uint8_t *)elements + sizeof bits * index, sizeof bits);
  return decoded_halves[bf16][bits];
}

static void read_shared(const pending_mma *work, shape of, bool is_b, float to[MAX_DEPTH][MAX_COLUMNS]) {
  const bool is_k_major = !(is_b ? of.b_is_n_major : of.a_is_m_major);
  const uint32_t run = 16 / of.element_bytes, rows = is_b ? of.columns : of.rows;
  for (uint32_t row = 0; row < rows; row += is_k_major ? 1 : run)
    for (uint32_t k = 0; k < DEPTH_BYTES / of.element_bytes; k += is_k_major ? run : 1) {
      const uint64_t descriptor = is_b ? work->operands.b : work->operands.a;
      const uint32_t address = emu_operand_address(descriptor, is_k_major, of.element_bytes, row, k);
      const uint8_t *piece = read_asynchronously("an MMA", address, work->issued_at);
      if (is_k_major ? k == 0 : row % (4 * run) == 0) require_awaited(address);
      for (uint32_t i = 0; i < run; i++)
        *(is_k_major ? &to[k + i][row] : &to[k][row + i]) = decode(piece, i, of.element_bytes, of.b_is_bf16);
    }
}

static uint32_t lane_of(shape of, uint32_t row) { return of.rows == TENSOR_LANES ? row : row / 16 * 32 + row % 16; }

static void multiply(const pending_mma *work, float cells[TENSOR_LANES][TENSOR_COLUMNS]) {
  static float a[MAX_DEPTH][MAX_COLUMNS], b[MAX_DEPTH][MAX_COLUMNS];
  const emu_tensor_operands *operands = &work->operands;
  const shape of = decode_instruction(operands);
  const uint32_t depth = DEPTH_BYTES / of.element_bytes;
  read_shared(work, of, true, b);
  if (!operands->a_is_in_tensor_memory) read_shared(work, of, false, a);
  for (uint32_t row = 0; row < of.rows; row++) {
    float *lane = cells[lane_of(of, row)], *sums = lane + operands->d, product[MAX_COLUMNS];
    memset(product, 0, sizeof(float) * of.columns);
    for (uint32_t k = 0; k < depth; k++) {
      const float left =
          operands->a_is_in_tensor_memory ? decode(lane + operands->a, k, of.element_bytes, of.a_is_bf16) : a[k][row];
      for (uint32_t n = 0; n < of.columns; n++) product[n] += left * b[k][n];
    }
    for (uint32_t n = 0; n < of.columns; n++) sums[n] = (operands->accumulate ? sums[n] : 0) + product[n];
  }
}

static pending_mma *enqueue(void) {
  tensor_memory *memory = &current->cta->tensor;
  while (memory->mmas_issued - memory->mmas_done == MAX_MMAS) run_next_mma(current->cta);
  pending_mma *work = &memory->mmas[memory->mmas_issued++ % MAX_MMAS];
  *work = (pending_mma){.issuer = current, .issued_at = event_clock, .fenced_at = current->fenced_at};
  return work;
}

void emu_tensor_mma(const emu_tensor_operands *operands) {
  const shape of = decode_instruction(operands);
  const bool in_cells = operands->a_is_in_tensor_memory;
  if (operands->d >> 16 || (in_cells && operands->a >> 16)) fault("the emulator models only MMAs that begin at lane 0");
  check_descriptor(operands->b);
  if (!in_cells) check_descriptor(operands->a);
  const cell_access by = next_access(MMA);
  const uint64_t product = (uint64_t)operands->d << 32 | of.rows << 16 | of.columns << 1 | operands->is_narrow;
  for (uint32_t row = 0; row < of.rows; row += BAND_LANES) {
    for (uint32_t n = 0; n < of.columns; n++) note_access(by, true, product, lane_of(of, row), operands->d + n);
    for (uint32_t k = 0; in_cells && k < DEPTH_BYTES / 4; k++)
      note_access(by, false, 0, lane_of(of, row), (uint32_t)operands->a + k);
  }
  enqueue()->operands = *operands;
}

// It includes a fence, so it also passes on what its thread has seen.
void emu_tensor_commit(uint32_t barrier) {
  pending_mma *work = enqueue();
  emu_tensor_fence(false);
  work->barrier = barrier, work->is_lazy = random_below(2);
  work->tells = current->warp->tensor.heard;
  work->tells.done[ACCESS_KINDS * (current->index / 32) + MMA] = current->warp->tensor.issued[MMA];
  maybe_yield();
}

bool has_eager_mma(const cta *owner) {
  const tensor_memory *memory = &owner->tensor;
  for (uint32_t i = memory->mmas_done; i != memory->mmas_issued; i++)
    if (memory->mmas[i % MAX_MMAS].barrier) return !memory->mmas[i % MAX_MMAS].is_lazy;
  return memory->mmas_done != memory->mmas_issued;
}

void run_next_mma(cta *owner) {
  const pending_mma *work = &owner->tensor.mmas[owner->tensor.mmas_done++ % MAX_MMAS];
  thread *const running = current;
  const uint64_t fenced_at = work->issuer->fenced_at;
  current = work->issuer, current->fenced_at = work->fenced_at;  // a later fence comes too late
  if (work->barrier) arrive_at(work->barrier, 0, &work->tells);
  else multiply(work, owner->tensor.cells);
  current->fenced_at = fenced_at, current = running;
}
