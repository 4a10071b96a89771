// ---- Sums: float32 gradients in the workspace, to which several CTAs add ----
//
// They take only the rows that exist, so short sequences waste nothing. A piece of the columns lies in pairs of rows,
// and a pair in steps of 16 columns. A step is one cache line, in the order of the registers that hold it.

DEVICE constexpr int whole_steps(int columns) { return (columns + 15) / 16 * 16; }
DEVICE int whole_pairs(int rows) { return (rows + 1) & ~1; }

DEVICE Words bits_of(Four four) {
  return {{float_to_bits(four.at[0]), float_to_bits(four.at[1]), float_to_bits(four.at[2]), float_to_bits(four.at[3])}};
}

// Where those lie, in a piece that is `width` wide.
DEVICE u32 offset_of_four(u32 width, u32 pair, u32 column) {
  return 8 * (pair * width + column) + lane_index() % 8 * ${ptx.vector_adds and 16 or 4};
}

@if ptx.vector_adds then
DEVICE void add_four(u64 to, Four four) { global_add_four(to, four.at); }
DEVICE void store_four(bool wanted, u64 to, Four four) { global_store_if(wanted, to, bits_of(four)); }
DEVICE Words load_four(u64 from) { return global_load(from); }
@else
DEVICE void add_four(u64 to, Four four) {
  UNROLL for (int j = 0; j < 4; j++) global_add_float(to + 32 * j, four.at[j]);
}
DEVICE void store_four(bool wanted, u64 to, Four four) {
  UNROLL for (int j = 0; wanted && j < 4; j++) store_float(to, 8 * j, four.at[j]);
}
DEVICE Words load_four(u64 from) {
  Words words;
  UNROLL for (int j = 0; j < 4; j++) words.at[j] = global_load_word(from + 32 * j);
  return words;
}
@end

// Of one block's rows, or one tile's keys.
template <int COLUMNS, int PIECE = 64> struct Sums {
  static constexpr int PADDED = whole_steps(COLUMNS), WIDEST = whole_steps(PIECE), ROW_BYTES = 4 * PADDED;
  u64 address;
  int rows;  // in whole pairs

  // A piece is named by its first column.
  static DEVICE int width(int piece) { return PADDED % WIDEST == 0 ? WIDEST : min(PADDED - piece, WIDEST); }
  DEVICE u64 at(int row, int piece) const { return address + u32(4 * (piece * rows + row * width(piece))); }

  // For the warp whose 16 rows begin at `row`. Rows past the end, whose dQ is 0, go to the last pair: a test would
  // become a branch around each addition.
  DEVICE bool has(int row, int r) const { return row + Mma::lane_row(r) < rows; }
  DEVICE u64 four_at(int row, int piece, int column, int r) const {
    return at(0, piece) + offset_of_four(width(piece), u32(min(row + Mma::lane_row(r), rows - 1)) / 2, 0) + 8 * column;
  }

  // From the first column of a piece on.
  template <class Values> DEVICE void load(Values &values, int row, int first_column) const {
    UNROLL for (int column = 0; column < 2 * Values::SIZE; column += 16)
      UNROLL for (int r = 0; r < Mma::ROWS && (PADDED % WIDEST == 0 || first_column + column < PADDED); r++) {
        const Words words = load_four(four_at(row, first_column + column / WIDEST * WIDEST, column % WIDEST, r));
        UNROLL for (int j = 0; j < 4; j++)
          if (index_in_step(column, r, j) < Values::SIZE)
            values.at[index_in_step(column, r, j)] = bits_to_float(words.at[j]);
      }
  }

  // By a whole CTA of the kernel before.
  DEVICE void clear() const {
    for (int at = 16 * thread_index(); at < rows * ROW_BYTES; at += 16 * SLOT_THREADS)
      global_store_if(true, address + at, {});
  }
};

// dQ is added up in pieces of this many columns.
[[maybe_unused]] constexpr int PIECE_COLUMNS = ${layout.piece_columns}, PIECES_ACROSS = ${layout.pieces_across};
using Piece = Fragment<PIECE_COLUMNS>;
using QuerySums = Sums<HEAD_DIM, PIECE_COLUMNS>;

DEVICE QuerySums query_sums(const Params &params, Block block) {
@if key.ragged then
  const u64 first = u64(block.head) * (params.q_length + params.batch) + (block.q_start + block.batch + block.row);
@else
  const u64 first = u64(block.head * params.batch + block.batch) * whole_pairs(params.q_length) + block.row;
@end
  const int rows = min(whole_pairs(row_count(params, block) - block.row), BLOCK_M);
  return {params.query_sums + first * QuerySums::ROW_BYTES, rows};
}

// A split tile has sums for dK and dV, and then counts of the parts that have added to each share of them.
struct KeySums {
  static constexpr u32 BYTES = ${layout.key_sums_bytes};
  static constexpr u32 D_V = BLOCK_N * Sums<HEAD_DIM>::ROW_BYTES, TURNS = D_V + BLOCK_N * Sums<VALUE_DIM>::ROW_BYTES;
  u64 address;

  DEVICE KeySums(const Params &params, Block sequence, int first_key)
      : address(params.key_sums + u64(split_number(params, sequence, first_key)) * BYTES) {}

  DEVICE Sums<HEAD_DIM> d_k() const { return {address, BLOCK_N}; }
  DEVICE Sums<VALUE_DIM> d_v() const { return {address + D_V, BLOCK_N}; }
  DEVICE u64 turns(bool of_d_v, int key, int slice) const {
    return address + TURNS + 4 * (2 * (slice * BLOCK_N + key) / 16 + of_d_v);
  }

  DEVICE void clear() const {
    for (u32 at = 16 * thread_index(); at < BYTES; at += 16 * SLOT_THREADS) global_store_if(true, address + at, {});
  }
};
