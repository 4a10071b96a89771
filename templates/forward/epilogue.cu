@if layout.has_residual and not layout.by_rows then
${include("forward/residual.cu")}

@end
// ---- Epilogue: normalizes a warp's rows and writes them out ----

constexpr bool MAY_FAIL = ${layout.may_fail};  // if the softmax's steady steps were not safe, a block is done again

DEVICE void store_lse(const Params &params, Block rows, int r, float lse) {
  if (Output::lane_column() == 0 && row_exists(params, rows, Output::lane_row(r)) && first_column_of(rows) == 0)
    store_float(params.lse, lse_index(params, rows, Output::lane_row(r)), lse);
}

// What the features make of a row's factor and LSE.
DEVICE Result result_of(const Params &params, Block rows, int r, float factor, float lse) {
  const int down = Output::lane_row(r);
  Result row = {query_at(params, rows, down).head, lse_index(params, rows, down), row_exists(params, rows, down),
                factor, lse};
  Features().on_result(params, row);
  return row;
}

@if key.cache then
DEVICE void store_mistaken_rows(const Params &params, Block rows) {
  if (lane_index() >= Output::WARP_ROWS || !row_exists(params, rows, lane_index())) return;
  fill_query(params, query_place(params, query_at(params, rows, lane_index())), true);
  if (rows.row + lane_index() == 0) report(params, mistake_of(rows), rows.batch);
}

@end
// Returns whether this lane's results can be trusted.
template <class Sums>
DEVICE bool store_rows(const Params &params, Block rows, const Softmax &softmax, const Sums &output) {
  PerRow sum, factor;
  UNROLL for (int r = 0; r < PerRow::SIZE; r++) {
    sum.at[r] = softmax.sum.total(r, output.product_with_ones(r));
    factor.at[r] = (sum.at[r] == 0.f ? 0.f : fast_reciprocal(sum.at[r]) * weight_gain(params)) * output.unit;
  }

  float probe = 0.f;
  if (!is_split(params, rows)) {
    constexpr bool HAS_HOOKS = ${features.have.changes_results};  // otherwise the LSE may not be needed at all
    const auto plain_lse = [&](int r) { return softmax.log_sum_exp(params, sum.at[r], r); };
    PerRow lse;
    UNROLL for (int r = 0; HAS_HOOKS && r < PerRow::SIZE; r++) {
      const Result row = result_of(params, rows, r, factor.at[r], plain_lse(r));
      factor.at[r] = row.factor, lse.at[r] = row.lse;
    }
@if layout.by_rows then
    probe = store_output(params, rows, output, factor.at[0]);
@else
@  if layout.has_residual then
    if (params.out_residual) store_residuals(params, rows, output, factor);
@  end
    probe = store_fragment<BLOCK_COLUMNS>(Writer{params, rows}, output, factor);
@end
    if (params.lse)
      UNROLL for (int r = 0; r < PerRow::SIZE; r++) store_lse(params, rows, r, HAS_HOOKS ? lse.at[r] : plain_lse(r));
  }
@if layout.packs_heads then
  if (is_split(params, rows)) probe = store_split(params, rows, softmax, output, sum, factor);
@end

  // Only bf16's weights are large enough to overflow the output.
  constexpr bool PROBES = MAY_FAIL && ${layout.operand_format == "bf16"} && !Softmax::IS_BARE;
  bool trusted = !PROBES || fabsf(probe) < infinity();
  UNROLL for (int r = 0; r < PerRow::SIZE; r++)
    trusted &= softmax.max.held(params, sum.at[r], r) | !row_exists(params, rows, Output::lane_row(r));
  return trusted;
}
