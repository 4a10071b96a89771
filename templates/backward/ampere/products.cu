// ---- Products: a warp has WARP_KEYS keys. Slices share out the rows of their scores, and dK's and dV's columns ----

constexpr int WARP_KEYS = ${schedule.warp_keys}, KEY_TILES = WARP_KEYS / 16, KEY_WARPS = BLOCK_N / WARP_KEYS;
constexpr int KEY_COLUMNS = ${layout.key_columns}, VALUE_COLUMNS = ${layout.value_columns};  // in a slice
using KTile = SharedTile<${layout.at.k}, BLOCK_N, HEAD_DIM>;
using VTile = SharedTile<${layout.at.v}, BLOCK_N, VALUE_DIM>;
using QTile = SharedTile<${layout.at.q}, BLOCK_M, HEAD_DIM, ${layout.q_chunks}>;
using DOutTile = SharedTile<${layout.at.d_out}, BLOCK_M, VALUE_DIM, ${layout.d_out_chunks}>;

DEVICE u32 gradient_buffer() { return shared_base() + ${layout.at.gradients}; }

// This warp's keys times its rows, both as they lie in shared memory.
template <class Keys, class Rows>
DEVICE void multiply_tiles(Scores (&product)[KEY_TILES], const Keys &keys, int warp_key, const Rows &rows, int slice) {
  const u32 lane = lane_index();
  UNROLL for (int t = 0; t < KEY_TILES; t++) product[t] = {};
  UNROLL for (int step = 0; step < Keys::PADDED_COLUMNS / 16; step++) {
    Words a[KEY_TILES];
    UNROLL for (int t = 0; t < KEY_TILES; t++)
      a[t] = load_matrices(keys.address(warp_key + 16 * t, lane % 16, step, lane / 16));
    UNROLL for (int row = 0; row < WARP_ROWS; row += 16) {
      const Words b =
          load_matrices(rows.address(slice * WARP_ROWS + row, lane % 8 + lane / 16 * 8, step, lane / 8 % 2));
      UNROLL for (int t = 0; t < KEY_TILES; t++) {
        multiply(product[t].at + row / 2, a[t].at, b.at[0], b.at[1]);
        multiply(product[t].at + row / 2 + 4, a[t].at, b.at[2], b.at[3]);
      }
    }
  }
}

// The weights or dS, as the A operands of dV or dK.
struct SumOperands {
  u32 buffer;
  Operands own[KEY_TILES];

  DEVICE Words at(int warp_key, int t, int row) const {
@if layout.slices > 1 then
    return load_matrices(buffer + row / 64 * SHARED_CHUNK_BYTES + (warp_key + 16 * t) * 128 +
                         swizzled(lane_index() % 16, row % 64 / 8 + lane_index() / 16));
@else
    const u32 *pairs = own[t].at + row / 4;
    return {{pairs[0], pairs[1], pairs[2], pairs[3]}};
@end
  }
};

// Adds 16 columns of a times b, or 8 if no more are left.
template <int COLUMNS> DEVICE void add_columns(Fragment<COLUMNS> &sum, int column, Words a, Words b) {
  multiply(sum.at + column / 2, a.at, b.at[0], b.at[1]);
  if (column + 8 < COLUMNS) multiply(sum.at + column / 2 + 4, a.at, b.at[2], b.at[3]);
}

// Adds what 16 rows give.
template <int COLUMNS, class Rows>
DEVICE void accumulate(Fragment<COLUMNS> (&sum)[KEY_TILES], const SumOperands &operands, int warp_key, const Rows &rows,
                       int row, int slice) {
  const u32 to_slice = slice * (COLUMNS / 64) * Rows::CHUNK_BYTES;
  Words a[KEY_TILES];
  UNROLL for (int t = 0; t < KEY_TILES; t++) a[t] = operands.at(warp_key, t, row);
  UNROLL for (int column = 0; column < COLUMNS; column += 16) {
    const Words b =
        load_transposed_matrices(rows.address(row, lane_index() % 16, column / 16, lane_index() / 16) + to_slice);
    UNROLL for (int t = 0; t < KEY_TILES; t++) add_columns(sum[t], column, a[t], b);
  }
}

// dS K, for 16 rows.
DEVICE Piece compute_piece(int row, int across) {
  const u32 lane = lane_index();
  const u32 gradients = gradient_buffer() + row / 64 * SHARED_CHUNK_BYTES +
      swizzled(lane % 8 + lane / 16 * 8, row % 64 / 8 + lane / 8 % 2);
  Piece piece = {};
  UNROLL for (int key = 0; key < BLOCK_N; key += 16) {
    const Words a = load_transposed_matrices(gradients + key * 128);
    UNROLL for (int column = 0; column < PIECE_COLUMNS; column += 16) {
      const u32 step = u32(across * PIECE_COLUMNS + column) / 16;
      add_columns(piece, column, a, load_transposed_matrices(KTile().address(key, lane % 16, step, lane / 16)));
    }
  }
  return piece;
}
