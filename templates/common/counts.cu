// In the workspace: how many blocks of one head come before each sequence, and then their total.
DEVICE u64 blocks_before(const Params &params, u64 sequence) { return params.workspace + 32 + 4 * sequence; }

// Each thread of one CTA counts a run of sequences. Only sequences that overlap can pass `most`, which the grid is
// sized for.
template <u32 THREADS> DEVICE void count_blocks(const Params &params, u32 most) {
  const u32 run = params.batch / THREADS + 1;
  const u32 first = min(thread_index() * run, (u32)params.batch), end = min(first + run, (u32)params.batch);
  u32 count = 0;
  for (u32 i = first; i < end; i++) count = min(count + blocks_of_sequence(params, i), most);
  shared_store_word(shared_base() + 4 * thread_index(), count);
  cta_sync();
  count = 0;
  for (u32 i = 0; i < thread_index(); i++) count = min(count + shared_load_word(shared_base() + 4 * i), most);
  for (u32 i = first; i < end; i++) {
    global_store_word(blocks_before(params, i), count);
    count = min(count + blocks_of_sequence(params, i), most);
  }
  if (thread_index() == THREADS - 1) global_store_word(blocks_before(params, params.batch), count);
}
