// ---- Visits: a CTA owns a tile of keys, and takes it through every block of rows that sees it ----

constexpr bool IN_ORDER = ${features.have.orders_sums};  // tiles add to a block's dQ in the order of their keys

// Blocks go from the last to the first, each through all the KV head's query heads. So neighbouring tiles stay on the
// same rows of Q, dO and dQ, and a short tile never waits for a longer one to reach its next head.
// Whole warps step through them together.
struct Visits {
  Block rows;
  int first_key, first_row, end_head;
@if layout.has_tile_lists then
  u32 entry;
@end

  DEVICE Visits(const Params &params, KeyTile tile) : rows(tile.sequence), first_key(tile.first_key) {
    const RowRange range = rows_seeing(params, rows, first_key, first_key + BLOCK_N - 1);
    first_row = (u32)range.first / BLOCK_M * BLOCK_M;
    end_head = (rows.head + 1) * params.group_size, rows.head = end_head - 1;
    rows.row = blocks_in(params, range.end) * BLOCK_M;
  }
@if layout.has_tile_lists then

  DEVICE u32 entry_of(const Params &params, Block block) const {
    return load_int(list_of(params, block), 2 + first_key / BLOCK_N);
  }

  DEVICE void skip(const Params &params, u32 count) {
    const u32 blocks = (rows.head + count + params.group_size - end_head) / params.group_size;
    rows.head += count - blocks * params.group_size, rows.row -= blocks * BLOCK_M;
  }

  // Each lane looks at one of the next 32 blocks. Returns whether any is left to visit.
  DEVICE bool skip_hidden_blocks(const Params &params) {
    ROLLED while (rows.row >= first_row) {
      Visits mine = *this;
      mine.skip(params, lane_index());
      const bool visited = mine.rows.row >= first_row && entry_of(params, mine.rows) & VISITED;
      float nearest = visited ? -float(lane_index()) : -32.f;
      UNROLL for (int lanes = 1; lanes < 32; lanes *= 2) nearest = fmaxf(nearest, shuffle_xor(nearest, lanes));
      const int skipped = warp_uniform(-nearest);
      if (skipped > 0) skip(params, skipped);
      if (skipped == 32) continue;
      entry = warp_uniform(entry_of(params, rows));
      return true;
    }
    return false;
  }
@end

  DEVICE bool next(const Params &params) {
@if not layout.visits_by_loop then
    if (++rows.head == end_head) rows.head -= params.group_size, rows.row -= BLOCK_M;
    return ${layout.has_tile_lists and "skip_hidden_blocks(params)" or "rows.row >= first_row"};
@else
    // Given a plain test, ptxas would reshape the warpgroups' loops.
    ROLLED for (rows.head++; rows.row >= first_row; rows.row -= BLOCK_M, rows.head -= params.group_size)
      if (rows.head < end_head) return ${layout.has_tile_lists and "skip_hidden_blocks(params)" or "true"};
    return false;
@end
  }

  DEVICE bool is_partly_masked() const { return ${layout.has_tile_lists and "entry & PARTLY_MASKED" or "false"}; }

  // How many earlier tiles visit the same rows.
  DEVICE u32 rank(const Params &params) const {
@if layout.has_tile_lists then
    return entry / EARLIER_VISIT;
@else
    return (u32)first_key / BLOCK_N - (u32)key_start(params, sequence_of(params, rows), rows.row) / BLOCK_N;
@end
  }
};
