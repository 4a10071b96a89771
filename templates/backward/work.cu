// ---- Work: an item is a tile of one KV head's keys, or a part of its visits ----

struct KeyTile {
  Block sequence;  // with the KV head
  int first_key;
  Part part;
};

DEVICE bool is_split(const Params &params, KeyTile tile) { return parts_of(params, tile.sequence) > 1; }
DEVICE bool has_nothing_to_do(const Params &params, KeyTile tile) {
  return tile.part.visits == 0 && is_split(params, tile);
}

// Whole heads go first, and then the split ones part by part. So an item waits only for earlier ones.
struct Work {
  using Item = KeyTile;

  static DEVICE u32 heads(const Params &params) { return params.kv_heads; }
@if key.ragged then
  static DEVICE u32 blocks_of_head(const Params &params, int q_length, int kv_length) {
    return tiles_holding(kv_length) * parts_of_sequence(params, q_length);
  }
  static DEVICE u32 split_heads(const Params &params, int q_length) {
    return parts_of_sequence(params, q_length) > 1 ? params.kv_heads : 0;
  }
  static DEVICE u32 items_in(const Params &, u32 items) { return items; }
@else
  static DEVICE u32 blocks_of_head(const Params &, int, int kv_length) { return tiles_holding(kv_length); }
  static DEVICE u32 split_heads(const Params &params, int) { return params.split_heads; }
  static DEVICE u32 items_in(const Params &params, u32 tiles) {
    return tiles + params.split_heads * tiles_holding(params.kv_length) * (params.splits - 1);
  }
@end

  // KV heads whose rows fit in L2 together.
  struct Group { u32 first, size, run; };  // a run is a head's tiles that start one after another

  static DEVICE Group group_of(const Params &params, u32 head, u32 heads, u32 tiles, int q_length, bool levels) {
    constexpr u32 ROWS_IN_L2 = (${schedule.l2_mib} << 20) / (6 * HEAD_DIM + 2 * VALUE_DIM);
    const u32 size = min(max(ROWS_IN_L2 / max(q_length, BLOCK_M) / max(params.group_size, 1), 1u), heads);
    const u32 first = head / size * size;
@if features.have.triangular then
    // The last group needs enough short tiles to level the finish, whether or not it fits. With grouped heads it is far
    // from fitting, so a run of tiles shares what the first of them brings into L2.
    constexpr u32 LAST_TILES = 256;
    constexpr int LONGEST_RUN = 8;
    const u32 last = (heads - min(max(LAST_TILES / max(tiles, 1u), 1u), heads)) / size * size;
    if (levels && first >= last) return {last, heads - last, (u32)min(max(params.group_size, 1), LONGEST_RUN)};
@end
    return {first, min(size, heads - first), 1};
  }

  // A group goes tile by tile. So a triangle's longest tiles come first, and tiles that add to the same dQ start some
  // time apart.
  static DEVICE HeadAndStart in_groups(const Params &params, u32 index, u32 heads, u32 tiles, int q_length,
                                       bool levels) {
    const Group group = group_of(params, index / tiles, heads, tiles, q_length, levels);
    index -= group.first * tiles;
    const u32 first = index / (group.size * group.run) * group.run, run = min(group.run, tiles - first);
    index -= first * group.size;
    return {group.first + index / run, first + index % run};
  }

  // An item waits for the same part of the tile before, and for the part before of its own tile. Both lie on the
  // diagonal before its own, and so have a start.
  static DEVICE u32 along_diagonals(u32 index, u32 tiles, u32 parts) {
    ROLLED for (u32 diagonal = 0;; diagonal++) {
      const u32 first = max(diagonal + 1, tiles) - tiles, count = min(diagonal + 1, parts) - first;
      if (index < count || count == 0) return (first + index) * (tiles - 1) + diagonal;
      index -= count;
    }
  }

  // The start is the item's number within its head.
  static DEVICE HeadAndStart order(const Params &params, u32 index, u32 heads, int q_length, int kv_length) {
    const u32 tiles = tiles_holding(kv_length), split = split_heads(params, q_length);
    u32 first_head = 0, part = 0;
    heads -= split;
    if (index >= heads * tiles) {
      index -= heads * tiles, first_head = heads, heads = split;
      const u32 parts = ${key.ragged and "parts_of_sequence(params, q_length)" or "params.splits"};
      if (mixes_parts(params)) return {first_head + index % heads, along_diagonals(index / heads, tiles, parts)};
      part = index / (heads * tiles), index %= heads * tiles;
    }
    const HeadAndStart at = in_groups(params, index, heads, tiles, q_length, split == 0);
    return {first_head + at.head, part * tiles + at.start};
  }

  static DEVICE u32 block_number(const Params &, u32 index) { return index; }

  static DEVICE Item item(const Params &params, Block block, u32) {
    const u32 number = block.row, tiles = tiles_holding(sequence_of(params, block).kv_length);
    const int first_key = number % tiles * BLOCK_N;
    block.row = 0;
    const Course course(params, block, first_key);
    return {block, first_key, course.part(block.head, number / tiles, parts_of(params, block))};
  }
};
