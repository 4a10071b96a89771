DEVICE void read_tile_counts(const Params &params, Block &block) {
  // The limit binds only if another call has written there.
  block.listed_tiles = min((u32)load_int(list_of(params, block), 1), list_words(params) - 2);
  block.whole_tiles = min((u32)load_int(list_of(params, block), 0), (u32)block.listed_tiles);
}

DEVICE u32 list_entry(const Params &params, Block rows, int tile) {
  return load_int(list_of(params, rows),
                  tile < rows.whole_tiles ? 2 + tile : list_words(params) - 1 - (tile - rows.whole_tiles));
}

DEVICE int key_in_entry(u32 entry) { return without_number(entry) & ~PARTLY_MASKED; }

DEVICE int unsplit_first_key(const Params &params, Block rows, int tile) {
  return key_in_entry(list_entry(params, rows, tile));
}

// The first whole tile visited is an edge tile too, since it is the first where every row is sure to meet a key.
DEVICE TileRange unsplit_tiles(const Params &params, Block rows, int) {
  if (!row_exists(params, rows, 0)) return {};
  return {rows.listed_tiles, params.scale < 0 ? 0 : max(rows.whole_tiles - 1, 0), 0};
}
