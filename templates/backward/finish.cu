// ---- The kernel after: rounds the sums into the gradients ----

// A warp's 16 rows, from `row` on, with as many columns at a time as its registers hold.
template <int COLUMNS, int PIECE, int FIRST = 0>
DEVICE void round_sums(Sums<COLUMNS, PIECE> sums, int row, bool were_written, GradientRows to, float factor) {
  constexpr int AT_ONCE = COLUMNS - FIRST < 256 ? COLUMNS - FIRST : 256;
  Fragment<AT_ONCE> values;
  sums.load(values, row, FIRST);
  if (!were_written) values = {};
  store_gradient({to.tensor, to.place, to.rows_left, FIRST, COLUMNS, to.staging}, values, factor);
  if constexpr (FIRST + AT_ONCE < COLUMNS)
    round_sums<COLUMNS, PIECE, FIRST + AT_ONCE>(sums, row, were_written, to, factor);
}

DEVICE u32 warp_staging() { return shared_base() + thread_index() / 32 * 16 * 128; }

DEVICE void round_query_gradients(const Params &params, u32 index, bool spoiled) {
  const Block block = block_in_slot(params, index), rows = block.down(thread_index() / 32 * 16);
  if (!row_exists(params, rows, 0)) return;
  const u64 slot = slot_address(params, index);
  const bool were_written = ${layout.first_stores and "global_load_word(slot + RANKS) > 0" or "true"};
  round_sums(query_sums(params, block), rows.row - block.row, were_written, query_rows(params, rows, 0, warp_staging()),
             spoiled ? not_a_number() : params.gradient_scale / gain_in(slot));
}

DEVICE void round_key_gradients(const Params &params, Block tile, bool spoiled) {
  const KeySums sums(params, tile, tile.row);
  const float factor = spoiled ? not_a_number() : 1.f;
  ROLLED for (int key = thread_index() / 32 * 16; key < BLOCK_N; key += SLOT_THREADS / 2) {
    const auto rows_of = [&](const Tensor &tensor) {
      return key_rows(params, tensor, tile, tile.row + key, 0, 0, warp_staging());
    };
    round_sums(sums.d_k(), key, true, rows_of(params.d_k), factor);
    round_sums(sums.d_v(), key, true, rows_of(params.d_v), factor);
  }
}

KERNEL(SLOT_THREADS, 1) void flasht_finish(ARGUMENT(Params) params) {
  await_predecessor(params);
  const bool spoiled = global_load_latest(stamp_address(params)) != (u32)params.call;
  Features().finish(params);
  Block tile;
  const u32 index = cta_count() - 1 - cta_index();  // the last sums are still in L2
  if (index < slot_count(params)) round_query_gradients(params, index, spoiled);
  else if (find_split_tile(params, index - slot_count(params), tile)) round_key_gradients(params, tile, spoiled);
  if (spoiled) give_up_workspace(params), spoil_results(params, thread_index(), SLOT_THREADS);
}
