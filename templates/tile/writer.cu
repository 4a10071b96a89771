// ---- Writer: lanes store the staged rows themselves ----

// `Target` says where the buffer and each row are, and which elements exist.
template <class Target> struct StagedWriter {
  const Target target;

  DEVICE u32 buffer() const { return target.buffer(); }
  DEVICE void begin(int) const { warp_sync(); }
  DEVICE void put(int column, Words pairs) const { stage_pairs(buffer(), column, pairs); }

  DEVICE void send(int first_column) const {
    const int piece = lane_index() % 8, column = first_column + 8 * piece;
    warp_sync();
    UNROLL for (int down = 0; down < Layout::WARP_ROWS; down += 4) {
      const int row = down + lane_index() / 8;
      const u64 to = target.address(row, column);
      const Words values = shared_load(buffer() + swizzled(row, piece));
      global_store_if(target.has(row, column), to, values);
    }
  }
};
