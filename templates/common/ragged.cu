struct Span { int start, length; };

// Whatever the arrays hold, the span lies within the tensor's `total` rows.
DEVICE Span span_of(u64 offsets, u64 used, u64 sequence, int total) {
  const int start = min(max((int)global_load_word(offsets + 4 * sequence), 0), total);
  const int slot = min(max((int)global_load_word(offsets + 4 * sequence + 4), start), total) - start;
  return {start, used ? min(max((int)global_load_word(used + 4 * sequence), 0), slot) : slot};
}

DEVICE Span query_span(const Params &params, u32 sequence) {
  return span_of(params.q_offsets, params.q_used, sequence, params.q_length);
}

// The last of `count` ascending numbers that is at most `value`, or else the first.
DEVICE u32 search(u64 numbers, u32 count, int value) {
  u32 found = 0;
  ROLLED for (u32 half; (half = count / 2) > 0; count -= half)
    if ((int)global_load_word(numbers + 4ull * (found + half)) <= value) found += half;
  return found;
}

// In the workspace: how many blocks of one head come before each sequence, and then their total.
DEVICE u64 blocks_before(const Params &params, u64 sequence) { return params.workspace + 32 + 4 * sequence; }

DEVICE u32 block_count(const Params &params) {
  return global_load_word(blocks_before(params, params.batch)) * params.heads;
}

DEVICE Block block_at(const Params &params, u32 index) {
  const u32 sequence = search(blocks_before(params, 0), params.batch, index / params.heads);
  const Span q = query_span(params, sequence);
  const Span kv = span_of(params.kv_offsets, params.kv_used, sequence, params.kv_length);
  index -= global_load_word(blocks_before(params, sequence)) * params.heads;
  const HeadAndRow at = order_blocks(params, index, params.heads, q.length, kv.length);
  return {(int)sequence, (int)at.head, (int)at.row, q.start, q.length, kv.start, kv.length};
}

constexpr u32 PREPARE_THREADS = ${layout.prepare_threads};

// Each thread counts a run of sequences. Only sequences that overlap can pass `most`, which the grid is sized for.
DEVICE void count_blocks(const Params &params) {
  const u32 most = params.q_length / BLOCK_M + params.batch, run = params.batch / PREPARE_THREADS + 1;
  const u32 first = min(thread_index() * run, (u32)params.batch), end = min(first + run, (u32)params.batch);
  u32 count = 0;
  for (u32 i = first; i < end; i++) count = min(count + blocks_in(query_span(params, i).length), most);
  shared_store_word(shared_base() + 4 * thread_index(), count);
  cta_sync();
  count = 0;
  for (u32 i = 0; i < thread_index(); i++) count = min(count + shared_load_word(shared_base() + 4 * i), most);
  for (u32 i = first; i < end; i++) {
    global_store_word(blocks_before(params, i), count);
    count = min(count + blocks_in(query_span(params, i).length), most);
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
      if (params.lse) global_store_word(params.lse + 4 * lse_index(params, alone), float_to_bits(-infinity()));
    }
  }
}

DEVICE void prepare_ragged_batch(const Params &params) {
  if (cta_index() == 0) count_blocks(params);
  clear_rows_in_no_sequence(params);
}
