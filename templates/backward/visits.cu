// ---- Visits: a CTA owns a tile of keys, and takes it through the blocks of rows of its part ----

constexpr bool IN_ORDER = ${features.have.orders_sums};  // tiles add to a block's dQ in the order of their keys

// Whole warps step through them together.
struct Visits {
  Block rows;
  Part part;  // with the visits that are left
  int first_key, end_head;
@if layout.has_tile_lists then
  u32 entries, lane = 31;  // the lanes hold the entries of 32 visits in a row, and this lane the current one's
  u32 visited = 0, partly_masked;  // a bit for each lane
@end

  DEVICE Visits(const Params &params, KeyTile tile) : rows(tile.sequence), part(tile.part), first_key(tile.first_key) {
    end_head = (rows.head + 1) * params.group_size;
    rows.head = part.head, rows.row = part.row;
  }

  DEVICE void descend(const Params &params, int blocks) {
    rows.head -= blocks * params.group_size, rows.row -= blocks * BLOCK_M;
@if features.have.most_keys then
    if (rows.row < part.first_row) rows.row += part.last_row + BLOCK_M - part.first_row;
@end
  }
@if layout.has_tile_lists then

  DEVICE u32 entry_of(const Params &params, Block block) const {
    return load_int(list_of(params, block), 2 + first_key / BLOCK_N);
  }

  DEVICE void skip(const Params &params, u32 count) {
    rows.head += count, part.visits -= count;
    descend(params, u32(rows.head + params.group_size - end_head) / params.group_size);
  }

  // Returns whether any block is left to visit.
  DEVICE bool skip_hidden_blocks(const Params &params) {
    ROLLED for (lane++; !(u64(visited) >> lane & 1);) {
      if (part.visits < 0) return false;
      if (lane == 32) {
        Visits mine = *this;
        mine.skip(params, lane_index());
        entries = mine.part.visits >= 0 ? entry_of(params, mine.rows) : 0, lane = 0;
        visited = warp_uniform(warp_ballot(entries & VISITED));
        partly_masked = warp_uniform(warp_ballot(entries & PARTLY_MASKED));
      }
      const u32 skipped = min(lowest_bit(visited >> lane), 32 - lane);
      skip(params, skipped), lane += skipped;
    }
    return true;
  }
@end

  DEVICE bool next(const Params &params) {
@if not layout.visits_by_loop then
    if (++rows.head == end_head) descend(params, 1);
    part.visits--;
    return ${layout.has_tile_lists and "skip_hidden_blocks(params)" or "part.visits >= 0"};
@else
    // Given a plain test, ptxas would reshape the warpgroups' loops.
    ROLLED for (rows.head++, part.visits--; part.visits >= 0; descend(params, 1))
      if (rows.head < end_head) return ${layout.has_tile_lists and "skip_hidden_blocks(params)" or "true"};
    return false;
@end
  }

  // It is 0 unless a mask hides part of the tile.
  DEVICE u32 list_entry() const {
    return ${layout.has_tile_lists and "partly_masked >> lane & 1 ? warp_uniform(from_lane(entries, lane)) : 0" or 0};
  }

  // How many earlier tiles visit the same rows.
  DEVICE u32 rank(const Params &params) const {
@if layout.has_tile_lists then
    return without_number(entry_of(params, rows)) / EARLIER_VISIT;
@else
    return (u32)first_key / BLOCK_N - (u32)key_start(params, sequence_of(params, rows), rows.row) / BLOCK_N;
@end
  }
};
