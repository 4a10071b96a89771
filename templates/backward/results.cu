// ---- Results: dK and dV leave from registers, and dQ is added up in the slots and rounded by the kernel after ----

struct GradientRows {
  const Tensor &tensor;
  const Place place;
  const int rows_left, first_column, end_column;
  const u32 staging;  // 16 rows of this warp's own

  DEVICE u32 buffer() const { return staging; }
  DEVICE bool has(int row, int column) const { return row < rows_left && first_column + column < end_column; }
  DEVICE u64 address(int row, int column) const {
    return row_address(tensor, place, row) + 2 * (first_column + column);
  }
};

template <int COLUMNS> DEVICE void store_gradient(GradientRows to, const Fragment<COLUMNS> &values, float factor) {
  store_fragment<COLUMNS>(StagedWriter<GradientRows>{to}, values, PerRow::all(factor));
}

// A tile's 16 keys from `key` on.
DEVICE GradientRows key_rows(const Params &params, const Tensor &tensor, KeyTile tile, int key, int first_column,
                             int end_column, u32 staging) {
  key += tile.first_key;
  return {tensor, key_place(params, tile.sequence, tile.sequence.head, key),
          sequence_of(params, tile.sequence).kv_length - key, first_column, end_column, staging};
}

using Piece = Fragment<PIECE_COLUMNS>;

DEVICE Words bits_of_four(const float *values) {
  return {{float_to_bits(values[0]), float_to_bits(values[1]), float_to_bits(values[2]), float_to_bits(values[3])}};
}

DEVICE void round_query_gradients(const Params &params, u32 index, bool spoiled) {
  const Block rows = rows_of_warp(params, index);
  if (!row_exists(params, rows, 0)) return;
  const u64 sums = sums_at(slot_address(params, index), thread_index() / 32 * 16, 0);
  Fragment<HEAD_DIM> d_q;
  UNROLL for (int first = 0; first < d_q.SIZE; first += 4) {
@if ptx.vector_adds then
    const Words words = global_load(sums + 128 * first);
    UNROLL for (int i = 0; i < 4; i++) d_q.at[first + i] = bits_to_float(words.at[i]);
@else
    UNROLL for (int i = first; i < first + 4; i++) d_q.at[i] = load_float(sums, 32 * i);
@end
  }
@if layout.first_stores then
  if (global_load_word(slot_address(params, index) + RANKS) == 0) d_q = {};  // no tile came to store its share
@end
  const int left = row_count(params, rows) - rows.row;
  const u32 staging = shared_base() + thread_index() / 32 * 16 * 128;
  const float factor = spoiled ? not_a_number() : params.gradient_scale / gain_in(slot_address(params, index));
  store_gradient({params.d_q, query_place(params, rows), left, 0, HEAD_DIM, staging}, d_q, factor);
}

KERNEL(SLOT_THREADS, 1) void flasht_finish(ARGUMENT(Params) params) {
  await_predecessor(params);
  const bool spoiled = global_load_latest(stamp_address(params)) != (u32)params.call;
  Features().finish(params);
  const u32 index = cta_count() - 1 - cta_index();  // the last slots are still in L2
  if (has_slot(params, index)) round_query_gradients(params, index, spoiled);
  if (spoiled) give_up_workspace(params), spoil_results(params, thread_index(), SLOT_THREADS);
}
