// ---- Fill: results that attention does not compute are zero, or NaN where a mistake has spoiled them ----

template <int COLUMNS> DEVICE void fill_row(const Tensor &tensor, Place place, bool spoiled) {
  const u32 pair = spoiled ? 0x7fff7fff : 0;
  ROLLED for (int column = 0; column < COLUMNS; column += 8)
    global_store_if(true, row_address(tensor, place, 0) + 2 * column, {{pair, pair, pair, pair}});
}

@if key.pass == "forward" then
@  if layout.packs_heads then
// As the top score of a row's first split, it tells the merge to leave the row alone. No arithmetic gives these bits.
constexpr u32 FILLED = 0xffffffff;

@  end
DEVICE void clear_residuals(const Params &params, Place place) {
@  if layout.has_residual then
  ROLLED for (int column = 0; params.out_residual && column < VALUE_DIM; column += 8)
    global_store_eight_if(true, residual_address(params, place, 0) + column, 0);
@  end
}

DEVICE void fill_query(const Params &params, Place place, bool spoiled) {
  fill_row<VALUE_DIM>(params.out, place, spoiled), clear_residuals(params, place);
  const u64 index = u64(place.batch * params.heads + place.head) * params.q_length + place.row;
  if (params.lse) store_float(params.lse, index, spoiled ? not_a_number() : -infinity());
@  if layout.packs_heads then
  if (params.splits > 1) global_store_word(params.partial_lse + 8 * index * params.splits, FILLED);
@  end
}
@else
DEVICE void fill_query(const Params &params, Place place, bool spoiled) {
  fill_row<HEAD_DIM>(params.d_q, place, spoiled);
}

DEVICE void fill_key(const Params &params, Place place, bool spoiled) {
  fill_row<HEAD_DIM>(params.d_k, place, spoiled), fill_row<VALUE_DIM>(params.d_v, place, spoiled);
}
@end
@if layout.trusts_workspace then

// One thread's share of the places of a tensor.
template <class Visit>
DEVICE void each_place(const Params &params, u32 heads, u32 rows, u64 thread, u64 threads, Visit visit) {
  ROLLED for (int batch = 0; batch < ${key.ragged and 1 or "params.batch"}; batch++)
    ROLLED for (int head = 0; head < heads; head++)
      ROLLED for (u64 row = thread; row < rows; row += threads) visit(Place{batch, head, int(row)});
}

// For a call that has lost its workspace. As many threads of each CTA take part.
DEVICE void spoil_results(const Params &params, u64 thread, u64 threads, u32 cta = cta_index(), u32 ctas = cta_count()) {
  thread += cta * threads, threads *= ctas;
  each_place(params, params.heads, params.q_length, thread, threads, [&](Place at) { fill_query(params, at, true); });
@  if key.pass == "backward" then
  each_place(params, params.kv_heads, params.kv_length, thread, threads, [&](Place at) { fill_key(params, at, true); });
@  end
}
@end
