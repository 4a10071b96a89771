// ---- Results: dK and dV leave from registers, into their tensors or a split tile's sums ----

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

DEVICE GradientRows query_rows(const Params &params, Block rows, int first_column, u32 staging) {
  return {params.d_q, query_place(params, rows), row_count(params, rows) - rows.row, first_column, HEAD_DIM, staging};
}

// 16 keys from `key` on.
DEVICE GradientRows key_rows(const Params &params, const Tensor &tensor, Block sequence, int key, int first_column,
                             int end_column, u32 staging) {
  return {tensor, key_place(params, sequence, sequence.head, key), sequence_of(params, sequence).kv_length - key,
          first_column, end_column, staging};
}

// What a warp has of a tile: 16 keys from `key` on, and one slice of the columns.
struct KeyResults {
  const Params &params;
  const KeyTile &tile;
  const int key, slice;
  const u32 staging;

  template <int COLUMNS> DEVICE void put_d_k(const Fragment<COLUMNS> &d_k, float gain) const {
    put<HEAD_DIM, false>(params.d_k, d_k, params.gradient_scale / gain);
  }
  template <int COLUMNS> DEVICE void put_d_v(const Fragment<COLUMNS> &d_v) const {
    put<VALUE_DIM, true>(params.d_v, d_v, weight_gain(params));
  }

  template <int END, bool IS_D_V, int COLUMNS>
  DEVICE void put(const Tensor &tensor, const Fragment<COLUMNS> &values, float factor) const {
    const int first_column = slice * COLUMNS;
    if (!is_split(params, tile))
      return store_gradient(key_rows(params, tensor, tile.sequence, tile.first_key + key, first_column, END, staging),
                            values, factor);
    const KeySums sums(params, tile.sequence, tile.first_key);
    const Sums<END> to = {IS_D_V ? sums.d_v().address : sums.d_k().address, BLOCK_N};
@if features.have.orders_sums then
    await_rank(params, sums.turns(IS_D_V, key, slice), tile.part.turn);  // by one lane, it would make ptxas spill
    warp_sync();
@end
    UNROLL for (int column = 0; column < COLUMNS; column += 16)
      UNROLL for (int r = 0; r < Mma::ROWS && first_column + column < END; r++)
        add_four(to.four_at(key, first_column + column / 64 * 64, column % 64, r), four_of(values, column, r, factor));
@if features.have.orders_sums then
    warp_sync();
    if (lane_index() == 0) global_count_up(sums.turns(IS_D_V, key, slice));
@end
  }
};
