// ---- Work: an item is a tile of one KV head's keys ----

struct KeyTile {
  Block sequence;  // with the KV head
  int first_key;
};

struct Work {
  using Item = KeyTile;

  static DEVICE u32 heads(const Params &params) { return params.kv_heads; }
  static DEVICE u32 blocks_of_head(const Params &, int, int kv_length) { return tiles_holding(kv_length); }

  // A group of heads whose rows fit in L2 goes tile by tile. So a triangle's longest tiles come first, and tiles that
  // add to the same dQ start some time apart.
  static DEVICE HeadAndStart order(const Params &params, u32 index, u32 heads, int q_length, int kv_length) {
    constexpr u32 ROWS_IN_L2 = (${schedule.l2_mib} << 20) / (6 * HEAD_DIM + 2 * VALUE_DIM);
    const u32 tiles = tiles_holding(kv_length);
    u32 group = min(max(ROWS_IN_L2 / max(q_length, BLOCK_M) / max(params.group_size, 1), 1u), heads);
    u32 heads_before = index / (group * tiles) * group;
    u32 run = 1;  // a head's tiles that start one after another
@if features.have.triangular then
    // The last group needs enough short tiles to level the finish, whether or not it fits. With grouped heads it is far
    // from fitting, so a run of tiles shares what the first of them brings into L2.
    constexpr u32 LAST_TILES = 256;
    constexpr int LONGEST_RUN = 8;
    const u32 last_group = (heads - min(max(LAST_TILES / tiles, 1u), heads)) / group * group;
    if (heads_before >= last_group)
      heads_before = last_group, group = heads, run = min(max(params.group_size, 1), LONGEST_RUN);
@end
    group = min(group, heads - heads_before), index -= heads_before * tiles;
    const u32 first = index / (group * run) * run;
    run = min(run, tiles - first), index -= first * group;
    return {heads_before + index / run, (first + index % run) * BLOCK_N};
  }

  static DEVICE u32 items_in(const Params &, u32 tiles) { return tiles; }
  static DEVICE u32 block_number(const Params &, u32 index) { return index; }
  static DEVICE Item item(const Params &, Block tile, u32) { return {tile.down(-tile.row), tile.row}; }
};
