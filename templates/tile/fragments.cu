// ---- Fragments: a warp's 16 rows, in the accumulator layout that mma.sync and wgmma share ----

constexpr int BLOCK_M = ${schedule.block_m};  // query rows in a block
constexpr int BLOCK_N = ${schedule.block_n};  // keys in a tile

// A thread holds parts of two rows, its halves. The four lanes of a quad hold the same two.
template <int COLUMNS> struct Fragment {
  static constexpr int SIZE = COLUMNS / 2;
  float at[SIZE];
};
DEVICE constexpr int half_of(int i) { return i / 2 % 2; }
DEVICE constexpr int column_of(int i) { return i / 4 * 8 + i % 2; }  // counted from lane_column()
DEVICE int lane_row(int half) { return lane_index() / 4 + 8 * half; }
DEVICE int lane_column() { return lane_index() % 4 * 2; }

// A fragment, rounded and paired: four words are the A operand for 16 columns.
template <int COLUMNS> struct Pairs {
  static constexpr int SIZE = COLUMNS / 4;
  u32 at[SIZE];
};

struct PerRow { float at[2]; };

// Byte offset of a 16-byte piece in a tile of 128-byte rows, swizzled as TMA and wgmma do it.
DEVICE u32 swizzled(u32 row, u32 piece) { return row * 128 + (piece ^ row % 8) * 16; }
