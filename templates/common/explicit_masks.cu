@local masks = {}
@masks[#masks + 1] = key.mask and "Mask{params.mask, 1, 1}" or nil
@masks[#masks + 1] = key.block_mask and "Mask{params.block_mask, (u32)params.block_mask_rows, (u32)params.block_mask_keys}" or nil
// What a mask does to a tile.
struct Verdict { bool keeps_some, hides_some; };

// A byte for each cell of `cell_rows` tokens by `cell_keys` keys. Zero hides the cell.
struct Mask {
  const Tensor &bytes;
  const u32 cell_rows, cell_keys;

  DEVICE u64 row_of(Block query) const { return row_address(bytes, {query.batch, query.head, int(query.row / cell_rows)}, 0); }

  // Sets a bit for each of this lane's columns that is hidden from a row.
  DEVICE void mark(const Params &params, Block rows, int first_key, u64 (&hidden)[2]) const {
    const u64 row[2] = {row_of(nearest_query(params, rows, lane_row(0))), row_of(nearest_query(params, rows, lane_row(1)))};
    const int last_key = sequence_of(params, rows).kv_length - 1;
    ROLLED for (int step = 0; step < BLOCK_N / 16; step++) {
      u32 bits[2] = {};
      UNROLL for (int i = 0; i < 8; i++) {
        const u32 key = min(first_key + 16 * step + lane_column() + column_of(i), last_key);
        bits[half_of(i)] |= (global_load_byte(row[half_of(i)] + key / cell_keys) == 0) << (i / 4 * 2 + i % 2);
      }
      UNROLL for (int half = 0; half < 2; half++) hidden[half] |= u64(bits[half]) << 4 * step;
    }
  }

  static DEVICE void scan(u64 from, u32 count, Verdict &verdict) {
    if (count >= 16 && from % 16 == 0) {
      const Words words = global_load(from);
      UNROLL for (u32 word : words.at) {
        verdict.keeps_some |= word != 0;
        verdict.hides_some |= ((word - 0x01010101) & ~word & 0x80808080) != 0;
      }
    } else {
      for (u32 i = 0; i < min(count, 16u); i++) {
        const bool kept = global_load_byte(from + i);
        verdict.keeps_some |= kept, verdict.hides_some |= !kept;
      }
    }
  }

  // On a block's rows and the keys from `first_key` to `last_key`. TEAM lanes share the reading.
  template <u32 TEAM> DEVICE Verdict judge(const Params &params, Block block, u32 first_key, u32 last_key) const {
    Block first = query_at(params, block, 0);
    first.head = block.head * rows_per_token(params);
    const u32 rows = bytes.row_stride ? nearest_query(params, block, BLOCK_M - 1).row / cell_rows - first.row / cell_rows + 1 : 1;
    const u32 heads = bytes.head_stride ? rows_per_token(params) : 1;
    const u32 cells = last_key / cell_keys - first_key / cell_keys + 1, runs = (cells + 15) / 16;
    const u64 corner = row_of(first) + first_key / cell_keys;
    Verdict verdict = {};
    for (u32 i = lane_index() % TEAM; i < heads * rows * runs; i += TEAM)
      scan(corner + i / runs / rows * bytes.head_stride + i / runs % rows * bytes.row_stride + i % runs * 16,
           cells - i % runs * 16, verdict);
    return TEAM == 1 ? verdict : Verdict{warp_any(verdict.keeps_some), warp_any(verdict.hides_some)};
  }
};

DEVICE void apply_masks(const Params &params, Scores &scores, Block rows, int first_key) {
  u64 hidden[2] = {};
@for _, mask in ipairs(masks) do
  ${mask}.mark(params, rows, first_key, hidden);
@end
  UNROLL for (int i = 0; i < Scores::SIZE; i++)
    if (hidden[half_of(i)] >> (i / 4 * 2 + i % 2) & 1) scores.at[i] = -infinity();
}

constexpr u32 TEAM = ${key.mask and 32 or 1};  // lanes that judge a tile together

// Of all the masks together, on the keys that the causal mask, window and chunk leave.
DEVICE Verdict judge_tile(const Params &params, Block block, int first_key) {
  const Sequence sequence = sequence_of(params, block);
  const int last_row = min(block.row + BLOCK_M, row_count(params, block)) - 1;
  const int last_key = min(first_key + BLOCK_N, key_limit(params, sequence, last_row)) - 1;
  Verdict all = {last_key >= ${(key.window or key.chunk) and "max(first_key, key_start(params, sequence, block.row))" or "first_key"}, false};
@for index = #masks, 1, -1 do
  if (all.keeps_some) {
    const Verdict one = ${masks[index]}
                            .judge<TEAM>(params, block, first_key, last_key);
    all = {one.keeps_some, all.hides_some || one.hides_some};
  }
@end
  return all;
}
