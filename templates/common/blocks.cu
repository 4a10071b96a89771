// ---- Blocks: the units of work, and their order ----

struct Block { int batch, head, row; };
DEVICE Block warp_uniform(Block block) {
  return {warp_uniform(block.batch), warp_uniform(block.head), warp_uniform(block.row)};
}

DEVICE u32 blocks_per_head(const Params &params) { return (params.q_length + BLOCK_M - 1u) / BLOCK_M; }
DEVICE u32 block_count(const Params &params) { return blocks_per_head(params) * params.heads * params.batch; }
DEVICE int kv_head_of(const Params &params, int head) { return (u32)head / ((u32)params.heads / params.kv_heads); }
DEVICE u64 row_address(const Tensor &tensor, Block rows, int row) {
  return tensor.address + rows.batch * tensor.batch_stride + rows.head * tensor.head_stride +
         (rows.row + row) * tensor.row_stride;
}

@if key.causal then
// Longest blocks first, within groups of heads whose K and V fit in L2 together. Groups are counted
// from the end, so that the last one is full and has short blocks to level the finish with.
DEVICE Block block_at(const Params &params, u32 index) {
  constexpr u32 KEYS_IN_L2 = (${schedule.l2_mib} << 20) / (2 * (HEAD_DIM + VALUE_DIM));
  const u32 all_heads = params.batch * params.heads, from_end = block_count(params) - 1 - index;
  const u32 kv_heads_in_l2 = max(KEYS_IN_L2 / max(params.kv_length, BLOCK_N), 1u);
  const u32 full_group = min((u64)kv_heads_in_l2 * ((u32)params.heads / params.kv_heads), (u64)all_heads);
  const u32 heads_after = from_end / (full_group * blocks_per_head(params)) * full_group;
  const u32 group = min(full_group, all_heads - heads_after), within = from_end - heads_after * blocks_per_head(params);
  const u32 head = all_heads - 1 - heads_after - within % group;
  return {int(head / params.heads), int(head % params.heads), int(within / group * BLOCK_M)};
}
@else
// A head's blocks are neighbours, so they find its K and V in L2.
DEVICE Block block_at(const Params &params, u32 index) {
  const u32 head = index / blocks_per_head(params);
  return {int(head / params.heads), int(head % params.heads), int(index % blocks_per_head(params) * BLOCK_M)};
}
@end
