// In the workspace: how many blocks of one head come before each sequence, and then their total.
DEVICE u64 blocks_before(const Params &params, u64 sequence) { return params.workspace + 32 + 4 * sequence; }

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

// Each thread counts a run of sequences. Only sequences that overlap can pass `most`, which the grid is sized for.
DEVICE void count_blocks(const Params &params) {
  const u32 most = params.q_length * rows_per_token(params) / BLOCK_M + params.batch;
  const u32 run = params.batch / PREPARE_THREADS + 1;
  const u32 first = min(thread_index() * run, (u32)params.batch), end = min(first + run, (u32)params.batch);
  u32 count = 0;
  for (u32 i = first; i < end; i++) count = min(count + blocks_in(params, query_span(params, i).length), most);
  shared_store_word(shared_base() + 4 * thread_index(), count);
  cta_sync();
  count = 0;
  for (u32 i = 0; i < thread_index(); i++) count = min(count + shared_load_word(shared_base() + 4 * i), most);
  for (u32 i = first; i < end; i++) {
    global_store_word(blocks_before(params, i), count);
    count = min(count + blocks_in(params, query_span(params, i).length), most);
  }
  if (thread_index() == PREPARE_THREADS - 1) global_store_word(blocks_before(params, params.batch), count);
}

DEVICE void clear_rows_in_no_sequence(const Params &params) {
  const int step = cta_count() * PREPARE_THREADS;
  for (int row = cta_index() * PREPARE_THREADS + thread_index(); row < params.q_length; row += step) {
    const Span span = params.batch > 0 ? query_span(params, search(params.q_offsets, params.batch, row)) : Span{};
    if (row >= span.start && row < span.start + span.length) continue;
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
  if (cta_index() == 0 && thread_index() == 0) global_store_word(params.workspace, 0);  // the counter of blocks dealt
  if (cta_index() == 0) count_blocks(params);
  clear_rows_in_no_sequence(params);
}
