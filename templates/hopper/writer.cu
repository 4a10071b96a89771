// ---- Writer: a warp's output leaves through shared memory by TMA, 64 columns at a time ----

struct Writer {
  const Params &params;
  const Block rows;

  DEVICE u32 buffer() const {
    return shared_base() + ${layout.at.staging} + (u32)rows.row % BLOCK_M * ${layout.staging_pitch};
  }

  // The buffer holds this many pieces of 64 columns, which are used in rotation.
  static constexpr int PIECES = ${layout.staging_pitch // 128};
  DEVICE u32 piece(int column) const { return buffer() + column / 64 % PIECES * 16 * 128; }

  DEVICE void begin(int first_column) const {
    if (first_column / 64 % PIECES == 0) tma_await_buffers(), warp_sync();
  }

  // Sixteen columns, as the pairs of an MMA fragment.
  DEVICE void put(int column, Words pairs) const {
    store_matrices(piece(column) + swizzled(lane_index() % 16, column % 64 / 8 + lane_index() / 16), pairs);
  }

  DEVICE void send(int first_column) const {
    fence_async_proxy();
    warp_sync();
    const Place to = query_place(params, rows);
    if (elect_one())
      tma_store(params.out_map, piece(first_column), first_column_of(rows) + first_column, to.row, to.head, to.batch);
  }
};
