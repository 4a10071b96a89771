// ---- Blocks: the order of the work ----

DEVICE u32 blocks_in(u32 rows) { return (rows + BLOCK_M - 1) / BLOCK_M; }

// Numbers the blocks of `heads` heads that have the same lengths.
struct HeadAndRow { u32 head, row; };

@if key.causal then
// Longest blocks first, within groups of heads whose K and V fit in L2 together. Groups are counted
// from the end, so that the last one is full and has short blocks to level the finish with.
DEVICE HeadAndRow order_blocks(const Params &params, u32 index, u32 heads, int q_length, int kv_length) {
  constexpr u32 KEYS_IN_L2 = (${schedule.l2_mib} << 20) / (2 * (HEAD_DIM + VALUE_DIM));
  const u32 per_head = blocks_in(q_length), from_end = per_head * heads - 1 - index;
  const u32 kv_heads_in_l2 = max(KEYS_IN_L2 / max(kv_length, BLOCK_N), 1u);
  const u32 full_group = min((u64)kv_heads_in_l2 * ((u32)params.heads / params.kv_heads), (u64)heads);
  const u32 heads_after = from_end / (full_group * per_head) * full_group;
  const u32 group = min(full_group, heads - heads_after), within = from_end - heads_after * per_head;
  return {heads - 1 - heads_after - within % group, within / group * BLOCK_M};
}
@else
// A head's blocks are neighbours, so they find its K and V in L2.
DEVICE HeadAndRow order_blocks(const Params &, u32 index, u32, int q_length, int) {
  return {index / blocks_in(q_length), index % blocks_in(q_length) * BLOCK_M};
}
@end

@if key.ragged then
${include("common/ragged.cu")}
@else
DEVICE u32 block_count(const Params &params) { return blocks_in(params.q_length) * params.heads * params.batch; }

DEVICE Block block_at(const Params &params, u32 index) {
  const HeadAndRow at = order_blocks(params, index, params.batch * params.heads, params.q_length, params.kv_length);
  return {int(at.head / params.heads), int(at.head % params.heads), int(at.row)};
}
@end
