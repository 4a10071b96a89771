// ---- Fragments: a warp's 16 rows, in the accumulator layout that mma.sync and wgmma share ----

constexpr int BLOCK_M = ${schedule.block_m};  // query rows in a block
constexpr int BLOCK_N = ${schedule.block_n};  // keys in a tile
[[maybe_unused]] constexpr int BLOCK_COLUMNS = ${layout.value_columns};  // of V and the output

// A thread holds parts of two rows, its halves. The four lanes of a quad hold the same two.
template <int COLUMNS> struct Fragment {
  static constexpr int SIZE = COLUMNS / 2;
  float at[SIZE];
};
DEVICE constexpr int half_of(int i) { return i / 2 % 2; }
DEVICE constexpr int column_of(int i) { return i / 4 * 8 + i % 2; }  // counted from lane_column()
DEVICE int lane_row(int half) { return lane_index() / 4 + 8 * half; }
DEVICE int lane_column() { return lane_index() % 4 * 2; }

using Scores = Fragment<BLOCK_N>;
using Output = Fragment<${layout.output_columns}>;
@if layout.sum_column then
constexpr int SUM_COLUMN = ${layout.sum_column};  // the eight columns of Output from here on each hold the row sum
@end

// Exponentiated scores, rounded and paired: four words are the A operand for 16 keys.
struct Weights {
  static constexpr int SIZE = BLOCK_N / 4;
  u32 at[SIZE];
};

@if layout.sum_column then
constexpr u32 ONES = ${key.dtype == "fp16" and "0x3c003c00" or "0x3f803f80"};  // a pair of them

@end
struct PerRow { float at[2]; };

// Byte offset of a 16-byte piece in a tile of 128-byte rows, swizzled as TMA and wgmma do it.
DEVICE u32 swizzled(u32 row, u32 piece) { return row * 128 + (piece ^ row % 8) * 16; }
