// ---- Byte masks: tensors that say which scores are kept ----

// What a mask does to a tile.
struct TileKind { bool keeps_some, hides_some; };

// A byte for each cell of `cell_rows` tokens by `cell_keys` keys. Zero hides the cell.
struct Mask {
  const Tensor &bytes;
  const u32 cell_rows, cell_keys;
  const bool is_fine;  // too much for one lane to read

  DEVICE u64 row_of(Block query) const {
    return row_address(bytes, {query.batch, query.head, int(query.row / cell_rows)}, 0);
  }

  DEVICE bool hides(u64 row, u32 key) const { return global_load_byte(row + key / cell_keys) == 0; }
  template <class At, class Tile> DEVICE void hide(At at, Tile &scores) const { at.hide(scores, *this); }

  static DEVICE void scan(u64 from, u32 count, TileKind &kind) {
    if (count >= 16 && from % 16 == 0) {
      const Words words = global_load(from);
      UNROLL for (u32 word : words.at) {
        kind.keeps_some |= word != 0;
        kind.hides_some |= ((word - 0x01010101) & ~word & 0x80808080) != 0;
      }
    } else {
      for (u32 i = 0; i < min(count, 16u); i++) {
        const bool kept = global_load_byte(from + i);
        kind.keeps_some |= kept, kind.hides_some |= !kept;
      }
    }
  }

  // On a block's rows and the keys from `first_key` to `last_key`. TEAM lanes share the reading.
  template <u32 TEAM> DEVICE TileKind classify(const Params &params, Block block, u32 first_key, u32 last_key) const {
    if (TEAM == 1 && is_fine) return {true, true};
    Block first = query_at(params, block, 0);
    first.head = block.head * rows_per_token(params);
    const u32 rows =
        bytes.row_stride ? nearest_query(params, block, BLOCK_M - 1).row / cell_rows - first.row / cell_rows + 1 : 1;
    const u32 heads = bytes.head_stride ? rows_per_token(params) : 1;
    const u32 cells = last_key / cell_keys - first_key / cell_keys + 1, runs = (cells + 15) / 16;
    const u64 corner = row_of(first) + first_key / cell_keys;
    TileKind kind = {};
    for (u32 i = lane_index() % TEAM; i < heads * rows * runs; i += TEAM)
      scan(corner + i / runs / rows * bytes.head_stride + i / runs % rows * bytes.row_stride + i % runs * 16,
           cells - i % runs * 16, kind);
    if (TEAM == 1) return kind;
    return {warp_any(kind.keeps_some), warp_any(kind.hides_some)};
  }
};

@for _, feature in ipairs(features:with("mask")) do
@  if feature.mask_type then
${include(feature.mask_type)}

@  end
DEVICE auto ${feature.name}_bytes(const Params &params) {
  return ${feature.mask};
}

@end
// Of all the masks together, on the keys in the rows' ranges. One lane alone may leave it open, by claiming both.
template <u32 TEAM> DEVICE TileKind classify_tile(const Params &params, Block block, int first_key) {
  const Sequence sequence = sequence_of(params, block);
  const int last_row = min(block.row + BLOCK_M, row_count(params, block)) - 1;
  const int last_key = min(first_key + BLOCK_N, key_limit(params, sequence, last_row)) - 1;
  TileKind all = {last_key >= max(first_key, key_start(params, sequence, block.row)), false};
@for _, feature in ipairs(features:with("mask")) do
  if (all.keeps_some) {
    const TileKind one = ${feature.name}_bytes(params).classify<TEAM>(params, block, first_key, last_key);
    all = {one.keeps_some, all.hides_some || one.hides_some};
  }
@end
  return all;
}
