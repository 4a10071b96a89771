@local probe = layout.may_fail and key.dtype == "bf16" and key.instrument ~= "bare"
// ---- Epilogue: normalizes a warp's 16 rows and writes them out ----

DEVICE void store_lse(const Params &params, Block rows, int half, float lse) {
  const int row = rows.row + lane_row(half);
  const u64 index = u64(rows.batch * params.heads + rows.head) * params.q_length + row;
  if (lane_column() == 0 && row < params.q_length) global_store_word(params.lse + 4 * index, float_to_bits(lse));
}

@if layout.may_fail then
// Returns whether this lane's results can be trusted.
@end
@local result = layout.may_fail and "bool" or "void"
DEVICE ${result} store_rows(const Params &params, Block rows, const Softmax &softmax, const Output &output) {
  PerRow sum, inverse;
  UNROLL for (int half = 0; half < 2; half++) {
    sum.at[half] = softmax.row_sum(output, half);
    inverse.at[half] = sum.at[half] == 0.f ? 0.f : fast_reciprocal(sum.at[half]);
  }

  const Writer writer = {params, rows};
@if probe then
  float probe = 0.f;  // stays finite unless the output overflowed
@end
  UNROLL for (int first = 0; first < VALUE_DIM; first += 64) {
    writer.begin();
    UNROLL for (int column = first; column < first + 64 && column < VALUE_DIM; column += 16) {
      Words pairs = {};
      UNROLL for (int j = 0; j < 4 && column + j / 2 * 8 < VALUE_DIM; j++) {
        const int i = column / 2 + 2 * j;
        const float low = output.at[i] * inverse.at[half_of(i)], high = output.at[i + 1] * inverse.at[half_of(i)];
        pairs.at[j] = pack_pair<FORMAT>(low, high);
@if probe then
        probe = fmaf(low, high, probe);
@end
      }
      writer.put(column, pairs);
    }
    writer.send(first);
  }

  if (params.lse)
    UNROLL for (int half = 0; half < 2; half++)
      store_lse(params, rows, half, softmax.log_sum_exp(params, sum.at[half], half));
@if layout.may_fail then
  bool trusted = ${probe and "fabsf(probe) < infinity()" or "true"};
  UNROLL for (int half = 0; half < 2; half++)
    trusted &= softmax.held(params, sum.at[half], half) | (rows.row + lane_row(half) >= params.q_length);
  return trusted;
@end
}
