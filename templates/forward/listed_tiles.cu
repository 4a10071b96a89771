DEVICE void read_tile_counts(const Params &params, Block &block) {
  // The limit binds only if another call has written there.
  block.listed_tiles = min((u32)load_int(list_of(params, block), 1), list_words(params) - 2);
  block.whole_tiles = min((u32)load_int(list_of(params, block), 0), (u32)block.listed_tiles);
}

DEVICE u32 list_entry(const Params &params, Block rows, int tile) {
  return load_int(list_of(params, rows),
                  tile < rows.whole_tiles ? 2 + tile : list_words(params) - 1 - (tile - rows.whole_tiles));
}

DEVICE int unsplit_first_key(const Params &params, Block rows, int tile) {
  return list_entry(params, rows, tile) & ~PARTLY_MASKED;
}
DEVICE bool is_partly_masked(const Params &params, Block rows, int tile) {
  return list_entry(params, rows, tile) & PARTLY_MASKED;
}

// The first whole tile visited is an edge tile too, since it is the first where every row is sure to meet a key.
DEVICE KeyTiles unsplit_tiles(const Params &params, Block rows, int) {
  if (!row_exists(params, rows, 0)) return {};
  return {rows.listed_tiles, params.scale < 0 ? 0 : max(rows.whole_tiles - 1, 0), 0};
}

// Sets a bit for each of this lane's columns that the mask hides from a row.
DEVICE void mark_hidden(const Params &params, Mask mask, Block rows, int first_key, u64 (&hidden)[2]) {
  u64 row[2];
  UNROLL for (int half = 0; half < 2; half++) row[half] = mask.row_of(nearest_query(params, rows, lane_row(half)));
  const int last_key = sequence_of(params, rows).kv_length - 1;
  ROLLED for (int step = 0; step < BLOCK_N / 16; step++) {
    u32 bits[2] = {};
    UNROLL for (int i = 0; i < 8; i++) {
      const u32 key = min(first_key + 16 * step + lane_column() + column_of(i), last_key);
      bits[half_of(i)] |= mask.hides(row[half_of(i)], key) << (i / 4 * 2 + i % 2);
    }
    UNROLL for (int half = 0; half < 2; half++) hidden[half] |= u64(bits[half]) << 4 * step;
  }
}

DEVICE void apply_masks(const Params &params, Scores &scores, Block rows, int first_key) {
  u64 hidden[2] = {};
@for _, mask in ipairs(layout.masks) do
  mark_hidden(params, ${mask}(params), rows, first_key, hidden);
@end
  UNROLL for (int i = 0; i < Scores::SIZE; i++)
    if (hidden[half_of(i)] >> (i / 4 * 2 + i % 2) & 1) scores.at[i] = -infinity();
}
