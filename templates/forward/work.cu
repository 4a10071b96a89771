// ---- Work: an item is a block of rows, or its share where V's columns are sliced or the keys are split ----

constexpr int BLOCK_COLUMNS = ${layout.value_columns};  // of V and the output, in one item
constexpr u32 SLICES = ${layout.slices};
DEVICE u32 split_count(const Params &params) { return ${layout.packs_heads and "params.splits" or 1}; }
@if layout.plans then

// Under a plan, a block's `split` is the slot that takes its result.
constexpr int NOT_SPLIT = -1;
DEVICE bool is_split(const Params &, Block block) { return block.split != NOT_SPLIT; }
@else
DEVICE bool is_split(const Params &params, Block) { return split_count(params) > 1; }
@end

@if layout.halves_blocks then
${include("forward/last_wave.cu")}
@else
DEVICE bool sits_out(Block, int) { return false; }
@end

struct Work {
  using Item = Block;

  static DEVICE u32 heads(const Params &params) { return block_heads(params); }
  static DEVICE u32 blocks_of_head(const Params &params, int q_length, int) { return blocks_in(params, q_length); }

@if features.have.triangular then
  // Longest blocks first, within groups of heads whose K and V fit in L2 together. Groups are counted
  // from the end, so that the last one is full and has short blocks to level the finish with.
  static DEVICE HeadAndStart order(const Params &params, u32 index, u32 heads, int q_length, int kv_length) {
    constexpr u32 KEYS_IN_L2 = (${schedule.l2_mib} << 20) / (${layout.has_e4m3 and 1 or 2} * (HEAD_DIM + VALUE_DIM));
    const u32 per_head = blocks_in(params, q_length), from_end = per_head * heads - 1 - index;
    const u32 kv_heads_in_l2 = max(KEYS_IN_L2 / max(kv_length, BLOCK_N), 1u);
    const u32 full_group = min((u64)kv_heads_in_l2 * ((u32)block_heads(params) / params.kv_heads), (u64)heads);
    const u32 heads_after = from_end / (full_group * per_head) * full_group;
    const u32 group = min(full_group, heads - heads_after), within = from_end - heads_after * per_head;
    return {heads - 1 - heads_after - within % group, within / group * BLOCK_M};
  }
@else
  // A head's blocks are neighbours, so they find its K and V in L2.
  static DEVICE HeadAndStart order(const Params &params, u32 index, u32, int q_length, int) {
    return {index / blocks_in(params, q_length), index % blocks_in(params, q_length) * BLOCK_M};
  }
@end

@if layout.halves_blocks then
  static DEVICE u32 items_in(const Params &, u32 blocks) { return 2 * blocks - first_halved(blocks); }
  static DEVICE u32 block_number(const Params &params, u32 index) { return index - (among_halves(params, index) + 1) / 2; }
@else
  static DEVICE u32 items_in(const Params &params, u32 blocks) { return blocks * split_count(params) * SLICES; }
  static DEVICE u32 block_number(const Params &params, u32 index) { return index / SLICES / split_count(params); }
@end

  static DEVICE Item item(const Params &params, Block block, u32 index) {
@if layout.halves_blocks then
    block.half = among_halves(params, index) < 0 ? 0 : 1 + among_halves(params, index) % 2;
@end
@if layout.slices > 1 then
    block.column = index % SLICES * (VALUE_DIM - BLOCK_COLUMNS);
@end
@if layout.has_tile_lists then
    read_tile_counts(params, block);
@end
@if layout.packs_heads then
    const u64 tiles = unsplit_tiles(params, block, BLOCK_M).count;
    block.split = index / SLICES % params.splits;
    block.first_tile = tiles * block.split / params.splits;
    block.tile_count = tiles * (block.split + 1) / params.splits - block.first_tile;
@end
@if layout.plans then
    if (params.splits == 1) block.split = NOT_SPLIT;
@end
    return block;
  }
};
