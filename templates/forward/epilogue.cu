@local probe = layout.may_fail and layout.operand_format == "bf16" and key.instrument ~= "bare"
// ---- Epilogue: normalizes a warp's 16 rows and writes them out ----

DEVICE void store_lse(const Params &params, Block rows, int half, float lse) {
  if (lane_column() == 0 && row_exists(params, rows, lane_row(half)) && first_column_of(rows) == 0)
    store_float(params.lse, lse_index(params, rows, lane_row(half)), lse);
}

@if layout.packs_heads then
// One split's result, in float32, for the merge. Its top and its sum stay apart, since a huge LSE would lose the sum.
DEVICE void store_split(const Params &params, Block rows, int half, const Output &output, float inverse, float top,
                        float log2_sum) {
  if (!row_exists(params, rows, lane_row(half))) return;
  const u64 split = lse_index(params, rows, lane_row(half)) * params.splits + rows.split;
  if (lane_column() == 0 && first_column_of(rows) == 0)
    store_float(params.partial_lse, 2 * split, top), store_float(params.partial_lse, 2 * split + 1, log2_sum);
  const u64 to = params.partial_out + 4 * (split * VALUE_DIM + first_column_of(rows) + lane_column());
  UNROLL for (int i = 0; i < BLOCK_COLUMNS / 2; i++)
    if (half_of(i) == half) store_float(to, column_of(i), output.at[i] * inverse);
}

@end
@if key.cache then
DEVICE void store_mistaken_rows(const Params &params, Block rows) {
  if (lane_index() >= 16 || !row_exists(params, rows, lane_index())) return;
  fill_query(params, query_place(params, query_at(params, rows, lane_index())), true);
  if (rows.row + lane_index() == 0) report(params, mistake_of(rows), rows.batch);
}

@end
@if key.sinks then
DEVICE float sink_of(const Params &params, Block rows, int half) {
  return load_float(params.sinks, query_at(params, rows, lane_row(half)).head);
}

@end
DEVICE float lse_of(const Params &params, Block rows, const Softmax &softmax, float sum, int half) {
  const float lse = softmax.log_sum_exp(params, sum, half);
  return lse${layout.offsets_lse and " + score_offset(params, rows, half)" or ""};
}

${include("tile/store.cu")}

@if layout.may_fail then
// Returns whether this lane's results can be trusted.
@end
@local result = layout.may_fail and "bool" or "void"
@local lse = key.sinks and "lse.at[half]" or "lse_of(params, rows, softmax, sum.at[half], half)"
DEVICE ${result} store_rows(const Params &params, Block rows, const Softmax &softmax, const Output &output) {
  PerRow sum, inverse${key.sinks and ", lse" or ""};
  UNROLL for (int half = 0; half < 2; half++) {
    sum.at[half] = softmax.row_sum(output, half);
    inverse.at[half] =
        sum.at[half] == 0.f ? 0.f : fast_reciprocal(sum.at[half])${key.dropout and " * params.dropout_gain" or ""};
@if layout.has_e4m3 then
    inverse.at[half] *= softmax.unit;
@end
@if key.sinks then
    lse.at[half] = lse_of(params, rows, softmax, sum.at[half], half);
    if (split_count(params) == 1) inverse.at[half] *= add_sink(sink_of(params, rows, half), lse.at[half]);
@end
  }

  [[maybe_unused]] float probe = 0.f;
  if (split_count(params) == 1) {
    probe = store_fragment<BLOCK_COLUMNS>(Writer{params, rows}, output, inverse);
    if (params.lse)
      UNROLL for (int half = 0; half < 2; half++) store_lse(params, rows, half, ${lse});
  }
@if layout.packs_heads then
  if (split_count(params) > 1) {
    UNROLL for (int half = 0; half < 2; half++)
      store_split(params, rows, half, output, inverse.at[half], softmax.origin(half),
                  fast_log2(sum.at[half]) + HEADROOM);
@  if probe then
    UNROLL for (int i = 0; i < BLOCK_COLUMNS / 2; i++) probe = fmaf(output.at[i], 0.f, probe);
@  end
  }
@end
@if layout.may_fail then
  bool trusted = ${probe and "fabsf(probe) < infinity()" or "true"};
  UNROLL for (int half = 0; half < 2; half++)
    trusted &= softmax.held(params, sum.at[half], half) | !row_exists(params, rows, lane_row(half));
  return trusted;
@end
}
