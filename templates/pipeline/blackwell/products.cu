${include("pipeline/hopper/operands.cu")}

// ---- Products: one thread issues them, and their sums lie in tensor memory ----

constexpr Format OPERAND_FORMAT = ${(layout.operand_format or key.dtype):upper()};

// What an MMA is told of its types and its shape. The sums are float32.
DEVICE constexpr u32 instruction_for(Format format, u32 rows, u32 columns, Major a, Major b) {
  const u32 type = format == BF16;
  return 1 << 4 | type << 7 | type << 10 | (a != K_MAJOR) << 15 | (b != K_MAJOR) << 16 | columns / 8 << 17 |
         rows / 16 << 24;
}

// A step is 32 bytes of the depth: that much of each row of a K-major tile, and otherwise 16 or 32 whole rows.
constexpr u32 ROWS_STEP_BYTES = OPERAND_FORMAT == E4M3 ? 2 * STEP_BYTES : STEP_BYTES;

template <class Tiles> struct KMajor {
  static constexpr Major MAJOR = K_MAJOR;
  const u32 address;

  DEVICE u64 at(int step) const { return Operand::at(address, 16).descriptor(step_offset<Tiles>(step)); }
};

// `gap` leads to its second chunk. If `stays`, that chunk is the same at every step.
struct Transposed {
  static constexpr Major MAJOR = N_MAJOR;
  const u32 address, gap;
  const bool stays = false;

  DEVICE u64 at(int step) const {
    return Operand::at(address, gap).descriptor(step * ROWS_STEP_BYTES, stays ? -step * ROWS_STEP_BYTES : 0);
  }
};

struct InTensorMemory {
  static constexpr Major MAJOR = K_MAJOR;
  const u32 column;

  DEVICE u32 at(int step) const { return column + 8 * step; }
};

template <int STEPS, class A, class B>
DEVICE void issue_product(u32 sums, u32 rows, u32 columns, A a, B b, bool accumulate) {
  const u32 instruction = instruction_for(OPERAND_FORMAT, rows, columns, A::MAJOR, B::MAJOR);
  UNROLL for (int step = 0; step < STEPS; step++)
    tensor_mma<OPERAND_FORMAT>(sums, a.at(step), b.at(step), instruction, accumulate || step > 0);
}
