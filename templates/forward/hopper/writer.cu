// ---- Writer: the staged rows leave by TMA, 64 columns at a time ----

struct Writer {
  const Params &params;
  const Block rows;

  DEVICE u32 buffer() const { return output_staging(rows); }

  // The buffer holds this many pieces of 64 columns, which are used in rotation.
  static constexpr int PIECES = ${layout.staging_pitch // 128};
  DEVICE u32 piece(int column) const { return buffer() + column / 64 % PIECES * 16 * 128; }

  DEVICE void begin(int first_column) const {
    if (first_column / 64 % PIECES == 0) tma_await_buffers(), warp_sync();
  }

  DEVICE void put(int column, Words pairs) const { stage_pairs(piece(column), column, pairs); }

  DEVICE void send(int first_column) const {
    fence_async_proxy();
    warp_sync();
    const Run to = query_place(params, rows);
    const auto store = [&](const TensorMap &map, int down, Place at) {
@if key.ragged then
      if (at.row < 0) return;  // unlike a load, a store may not begin before its map
@end
      tma_store(map, piece(first_column) + down * 128, first_column_of(rows) + first_column, at.row, at.head, at.batch);
    };
@if key.ragged then
    if (elect_one()) out_map(params).cover(to, min(to.left, 16), 16, store);
@else
    if (elect_one()) store(out_map(params), 0, to);
@end
  }
};
