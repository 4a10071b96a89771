DEVICE u32 blocks_of(const Params &params, Spans spans) { return blocks_in(params, spans.queries.length); }

DEVICE u32 row_block_count(const Params &params) {
  return global_load_word(blocks_before(params, params.batch)) * block_heads(params);
}

DEVICE Block row_block_at(const Params &params, u32 index) {
  const u32 heads = block_heads(params);
  Block block = sequence_at<true>(params, search(blocks_before(params, 0), params.batch, index / heads));
  index -= global_load_word(blocks_before(params, block.batch)) * heads;
  const HeadAndRow at = order_blocks(params, index, heads, block.q_length, block.kv_length);
  block.head = at.head, block.row = at.row;
  return block;
}
