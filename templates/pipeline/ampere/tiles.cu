// ---- Tiles in shared memory: chunks of ROWS rows by 64 columns, which all threads fill together ----

constexpr int THREADS = ${layout.threads};

${include("pipeline/copies.cu")}

// Eight elements.
template <int BYTES> DEVICE void copy(u32 to, u64 from, bool exists) {
@if key.e4m3_kv then
  if (BYTES == 1) return shared_store(to, exists ? widen(global_load_word(from), global_load_word(from + 4)) : Words{});
@end
  copy_piece(to, from, exists);
}

// Until every thread's copies have landed, and every warp is done with the tiles that it was reading.
DEVICE void await_tiles() {
@if schedule.copies == "async" then
  await_copies();
@end
  barrier_sync(0, THREADS);
}

template <u32 FIRST, int ROWS, int COLUMNS, int CHUNKS = (COLUMNS + 63) / 64, int BYTES = 2>  // of an element
struct SharedTile {
  static constexpr int PADDED_COLUMNS = (COLUMNS + 15) / 16 * 16;
  static constexpr u32 CHUNK_BYTES = ROWS * 128;
  u32 stage = 0;
  u64 source = 0;  // of this thread's first piece of the next tile

  DEVICE u32 base(u32 stages_on = 0) const {
    return shared_base() + FIRST + (stage ^ stages_on) * CHUNKS * CHUNK_BYTES;
  }
  DEVICE void aim(const Tensor &tensor, Place from, int first_column = 0) {
    source = row_address(tensor, from, thread_index() / 8) + BYTES * (thread_index() % 8 * 8) + BYTES * first_column;
  }

  // 16 bytes at `column`, which is 16 x step or 8 more. `top_row` is a multiple of 8.
  DEVICE u32 address(int top_row, u32 row, int step, u32 upper_columns) const {
    return base() + step / 4 * CHUNK_BYTES + top_row * 128 + swizzled(row, step % 4 * 2 + upper_columns);
  }

  static constexpr int ROWS_AT_ONCE = THREADS / 8;
  static DEVICE bool has_row(int down) { return down + ROWS_AT_ONCE <= ROWS || down + thread_index() / 8 < ROWS; }

  // This thread's pieces of a row. Absent rows, and the padding columns, become zero: memory there could hold NaN.
  DEVICE void load_row(u32 stages_on, int down, u64 from, bool exists) const {
    const u32 piece = thread_index() % 8, first_row = thread_index() / 8;
    const u32 offset = ROWS_AT_ONCE % 8 ? swizzled(down + first_row, piece) : down * 128 + swizzled(first_row, piece);
    const u32 to = base(stages_on) + offset;
    UNROLL for (int chunk = 0; chunk < CHUNKS; chunk++) {
      const int column = 64 * chunk + 8 * piece;
      if (column < PADDED_COLUMNS)
        copy<BYTES>(to + chunk * CHUNK_BYTES, from + 64 * BYTES * chunk, exists && column < COLUMNS);
    }
  }

  // Loads a tile of which `rows` rows exist, and moves on to the one before it.
  DEVICE void load(const Tensor &tensor, u32 stages_on = 0, int rows = ROWS) {
    u64 from = source;
    source -= ROWS * tensor.row_stride;
    UNROLL for (int down = 0; down < ROWS; down += ROWS_AT_ONCE, from += ROWS_AT_ONCE * tensor.row_stride) {
      if (!has_row(down)) break;
      load_row(stages_on, down, from, rows >= ROWS || int(down + thread_index() / 8) < rows);
    }
  }
@if key.paged then

  DEVICE void load_pages(const Params &params, const Tensor &tensor, u32 stages_on, Keys keys, int first_column) const {
    Place places[(ROWS + ROWS_AT_ONCE - 1) / ROWS_AT_ONCE];  // all looked up first, so that the waits overlap
    UNROLL for (int down = 0; down < ROWS; down += ROWS_AT_ONCE)
      places[down / ROWS_AT_ONCE] = cache_place(params, keys, down + thread_index() / 8);
    UNROLL for (int down = 0; down < ROWS; down += ROWS_AT_ONCE) {
      if (!has_row(down)) break;
      const Place place = places[down / ROWS_AT_ONCE];
      load_row(stages_on, down, row_address(tensor, place, 0) + BYTES * (thread_index() % 8 * 8) + BYTES * first_column,
               place.batch >= 0);
    }
  }
@end
};
