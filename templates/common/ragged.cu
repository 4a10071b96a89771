DEVICE u32 blocks_of_sequence(const Params &params, u32 sequence) {
  return blocks_in(params, query_span(params, sequence).length);
}

${include("common/counts.cu")}

DEVICE u32 row_block_count(const Params &params) {
  return global_load_word(blocks_before(params, params.batch)) * block_heads(params);
}

DEVICE Block row_block_at(const Params &params, u32 index) {
  const u32 heads = block_heads(params);
  Block block = sequence_at(params, search(blocks_before(params, 0), params.batch, index / heads));
  index -= global_load_word(blocks_before(params, block.batch)) * heads;
  const HeadAndRow at = order_blocks(params, index, heads, block.q_length, block.kv_length);
  block.head = at.head, block.row = at.row;
  return block;
}

constexpr u32 PREPARE_THREADS = ${layout.helper_threads};

DEVICE void clear_rows_in_no_sequence(const Params &params) {
  const int step = cta_count() * PREPARE_THREADS;
  for (int row = cta_index() * PREPARE_THREADS + thread_index(); row < params.q_length; row += step) {
    if (params.batch > 0 && query_span(params, search(params.q_offsets, params.batch, row)).holds(row)) continue;
    ROLLED for (int head = 0; head < params.heads; head++) {
      const Block alone = {0, head, 0, row, 1};
      UNROLL for (int column = 0; column < VALUE_DIM; column += 8)
        global_store_if(true, row_address(params.out, query_place(params, alone), 0) + 2 * column, {});
      if (params.lse) store_float(params.lse, first_lse(params, alone), -infinity());
@if layout.packed then
      ROLLED for (int split = 0; params.splits > 1 && split < params.splits; split++)
        store_float(params.partial_lse, first_lse(params, alone) * params.splits + split, -infinity());
@end
    }
  }
}

KERNEL(PREPARE_THREADS, 1) void flasht_prepare(ARGUMENT(Params) params) {
  take_turn_in_stream();
  if (cta_index() == 0)
    count_blocks<PREPARE_THREADS>(params, params.q_length * rows_per_token(params) / BLOCK_M + params.batch);
  clear_rows_in_no_sequence(params);
}
