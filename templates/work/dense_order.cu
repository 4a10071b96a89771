// The whole batch counts as one sequence with more heads.
DEVICE Block block_at(const Params &params, u32 index) {
  const u32 heads = Work::heads(params);
  const HeadAndStart at = Work::order(params, index, params.batch * heads, params.q_length, params.kv_length);
  Block block = sequence_at(params, at.head / heads);
  block.head = at.head % heads, block.row = at.start;
  return block;
}
