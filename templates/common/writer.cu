// ---- Writer: a warp's output goes through shared memory, so that it leaves in whole cache lines ----

struct Writer {
  const Params &params;
  const Block rows;

  DEVICE u32 buffer() const { return shared_base() + ${layout.at.staging} + (u32)rows.row % BLOCK_M * 128; }
  DEVICE void begin() const { warp_sync(); }

  // Sixteen columns, as the pairs of an MMA fragment.
  DEVICE void put(int column, Words pairs) const {
    UNROLL for (int j = 0; j < 4; j++)
      shared_store_word(buffer() + swizzled(lane_row(j % 2), column % 64 / 8 + j / 2) + 2 * lane_column(), pairs.at[j]);
  }

  DEVICE void send(int first_column) const {
    const int piece = lane_index() % 8, column = first_column + 8 * piece;
    warp_sync();
    UNROLL for (int down = 0; down < 16; down += 4) {
      const int row = down + lane_index() / 8;
      const u64 to = query_address(params, params.out, rows, row) + 2 * (first_column_of(rows) + column);
      const Words values = shared_load(buffer() + swizzled(row, piece));
      global_store_if(row_exists(params, rows, row) && column < BLOCK_COLUMNS, to, values);
    }
  }
};
