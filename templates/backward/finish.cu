// ---- The kernel after: rounds the sums into the gradients ----

// A warp's 16 rows, from `row` on, with few columns at a time, so that many warps fit on an SM.
template <int COLUMNS, int PIECE, int FIRST = 0>
DEVICE void round_sums(Sums<COLUMNS, PIECE> sums, int row, bool were_written, GradientRows to, float factor) {
  constexpr int AT_ONCE = COLUMNS - FIRST < 64 ? COLUMNS - FIRST : 64;
  Fragment<AT_ONCE> values;
  sums.load(values, row, FIRST);
  if (!were_written) values = {};
  store_gradient({to.tensor, to.place, to.rows_left, FIRST, COLUMNS, to.staging}, values, factor);
  if constexpr (FIRST + AT_ONCE < COLUMNS)
    round_sums<COLUMNS, PIECE, FIRST + AT_ONCE>(sums, row, were_written, to, factor);
}

DEVICE u32 warp_staging() { return shared_base() + thread_index() / 32 * 16 * 128; }

DEVICE bool is_spoiled(const Params &params) { return global_load_latest(stamp_address(params)) != (u32)params.call; }
@if layout.finishes_early then

DEVICE u32 tiles_visiting(const Params &params, Block block) {
@  if layout.has_tile_lists then
  return load_int(list_of(params, block), 1);
@  else
  const Sequence sequence = sequence_of(params, block);
  const int end = tiles_holding(key_limit(params, sequence, min(block.row + BLOCK_M, sequence.q_length) - 1));
  return max(end - key_start(params, sequence, block.row) / BLOCK_N, 0);
@  end
}
@end

DEVICE void round_query_gradients(const Params &params, u32 index) {
  const Block block = block_in_slot(params, index), rows = block.down(thread_index() / 32 * 16);
  if (!row_exists(params, rows, 0)) return;
  const u64 slot = slot_address(params, index);
@if layout.finishes_early then
  const u32 tiles = tiles_visiting(params, block);
  if (!global_poll_count(slot + RANKS, tiles)) await_previous_kernel();
  warp_sync();
  const bool were_written = tiles > 0;
@else
  const bool were_written = ${layout.first_stores and "global_load_word(slot + RANKS) > 0" or "true"};
@end
  round_sums(query_sums(params, block), rows.row - block.row, were_written, query_rows(params, rows, 0, warp_staging()),
             is_spoiled(params) ? not_a_number() : params.gradient_scale / gain_in(slot));
}

DEVICE void round_key_gradients(const Params &params, Block tile) {
  const KeySums sums(params, tile, tile.row);
  const float factor = is_spoiled(params) ? not_a_number() : 1.f;
  ROLLED for (int key = thread_index() / 32 * 16; key < BLOCK_N; key += SLOT_THREADS / 2) {
    const auto rows_of = [&](const Tensor &tensor) {
      return key_rows(params, tensor, tile, tile.row + key, 0, 0, warp_staging());
    };
    round_sums(sums.d_k(), key, true, rows_of(params.d_k), factor);
    round_sums(sums.d_v(), key, true, rows_of(params.d_v), factor);
  }
}

// Blocks are rounded in about the order in which they become whole.
DEVICE u32 slot_to_round(const Params &params, u32 index) {
@if not layout.finishes_early then
  return slot_count(params) - 1 - index;  // the last sums are still in L2
@elseif key.ragged then
  return index % params.heads * slots_per_head(params) + index / params.heads;
@else
  const u32 blocks = blocks_in(params, params.q_length), per_kv_head = blocks * params.group_size;
  const u32 whole = params.batch * params.kv_heads - params.split_heads, kv_head = index / per_kv_head;
  Work::Group group = {whole, (u32)params.split_heads, 1};
  if (kv_head < whole)
    group = Work::group_of(params, kv_head, whole, tiles_holding(params.kv_length), params.q_length, !params.split_heads);
  index -= group.first * per_kv_head;
  const u32 heads = group.size * params.group_size, head = group.first * params.group_size + index % heads;
  return head % params.heads * slots_per_head(params) + head / params.heads * blocks + (blocks - 1 - index / heads);
@end
}

// It starts on the SMs that the main kernel leaves. The last CTAs wait for that kernel's end, and so does the call.
KERNEL(SLOT_THREADS, 768 / SLOT_THREADS) void flasht_finish(ARGUMENT(Params) params) {
  const u32 closers = min(cta_count(), 64u), from_last = cta_count() - 1 - cta_index();
@if layout.finishes_early then
  let_next_kernel_start();
@  if layout.checked or layout.has_tile_lists then
  run_beside_previous_kernel();
@  end
@end
  if (cta_index() < slot_count(params)) round_query_gradients(params, slot_to_round(params, cta_index()));
  if (cta_index() < slot_count(params) && from_last >= closers) return;

  await_predecessor(params);
  Block tile;
  if (cta_index() >= slot_count(params) && find_split_tile(params, from_last, tile)) round_key_gradients(params, tile);
  if (from_last >= closers) return;
  Features().finish(params, from_last, closers);
  if (is_spoiled(params))
    give_up_workspace(params), spoil_results(params, thread_index(), SLOT_THREADS, from_last, closers);
}
