// ---- Tiles in shared memory: chunks of ROWS rows by 64 columns, which all threads fill together ----

constexpr int THREADS = ${layout.threads}, WARP_ROWS = ${schedule.warp_rows}, ROW_TILES = WARP_ROWS / 16;

DEVICE void copy_piece(u32 to, u64 from, bool exists) {
@if schedule.copies == "async" then
  copy_async(to, from, exists);
@else
  shared_store(to, exists ? global_load(from) : Words{});
@end
}

// Until every thread's copies have landed, and every warp is done with the tiles that it was reading.
DEVICE void await_tiles() {
@if schedule.copies == "async" then
  await_copies();
@end
  barrier_sync(0, THREADS);
}

template <u32 FIRST, int ROWS, int COLUMNS> struct Tile {
  static constexpr int CHUNKS = (COLUMNS + 63) / 64, PADDED_COLUMNS = (COLUMNS + 15) / 16 * 16;
  static constexpr u32 CHUNK_BYTES = ROWS * 128;
  u32 stage = 0;
  u64 source = 0;  // of this thread's first piece of the next tile

  DEVICE u32 base(u32 stages_on = 0) const {
    return shared_base() + FIRST + (stage ^ stages_on) * CHUNKS * CHUNK_BYTES;
  }
  DEVICE void aim(const Tensor &tensor, Place from) {
    source = row_address(tensor, from, thread_index() / 8) + thread_index() % 8 * 16;
  }

  // 16 bytes at `column`, which is 16 x step or 8 more. `top_row` is a multiple of 8.
  DEVICE u32 address(int top_row, u32 row, int step, u32 upper_columns) const {
    return base() + step / 4 * CHUNK_BYTES + top_row * 128 + swizzled(row, step % 4 * 2 + upper_columns);
  }

  // Loads a tile, and moves on to the one before it. Rows from `rows` on, and the padding columns, become zero:
  // whatever lies there in memory could be NaN.
  DEVICE void load(const Tensor &tensor, u32 stages_on = 0, int rows = ROWS) {
    constexpr int ROWS_AT_ONCE = THREADS / 8;
    const u32 piece = thread_index() % 8, first_row = thread_index() / 8;
    u64 from = source;
    source -= ROWS * tensor.row_stride;
    UNROLL for (int down = 0; down < ROWS; down += ROWS_AT_ONCE, from += ROWS_AT_ONCE * tensor.row_stride) {
      if (down + ROWS_AT_ONCE > ROWS && down + first_row >= ROWS) break;
      const u32 offset = ROWS_AT_ONCE % 8 ? swizzled(down + first_row, piece) : down * 128 + swizzled(first_row, piece);
      const u32 to = base(stages_on) + offset;
      const bool row_exists = rows >= ROWS || int(down + first_row) < rows;
      UNROLL for (int chunk = 0; chunk < CHUNKS; chunk++) {
        const int column = 64 * chunk + 8 * piece;
        if (column < PADDED_COLUMNS)
          copy_piece(to + chunk * CHUNK_BYTES, from + 128 * chunk, row_exists && column < COLUMNS);
      }
    }
  }
};

using QTile = Tile<${layout.at.q}, BLOCK_M, HEAD_DIM>;
using KTile = Tile<${layout.at.k}, BLOCK_N, HEAD_DIM>;
using VTile = Tile<${layout.at.v}, BLOCK_N, VALUE_DIM>;
