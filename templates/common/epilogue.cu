@local probe = layout.may_fail and key.dtype == "bf16" and key.instrument ~= "bare"
// ---- Epilogue: normalizes a warp's 16 rows and writes them out ----

DEVICE void store_lse(const Params &params, Block rows, int half, float lse) {
  if (lane_column() == 0 && row_exists(params, rows, lane_row(half)))
    global_store_word(params.lse + 4 * (lse_index(params, rows) + rows.row + lane_row(half)), float_to_bits(lse));
}

@if key.sinks then
DEVICE float sink_of(const Params &params, Block rows) {
  return bits_to_float(global_load_word(params.sinks + 4ull * rows.head));
}

// A sink is one more logit, with no value. Adds it to a row's LSE, and returns the share that the keys keep.
DEVICE float add_sink(float sink, float &lse) {
  constexpr float LOG2_E = 1.44269504f;
  const float top = fmaxf(lse, sink);
  if (top == -infinity()) return 0.f;
  const float keys = fast_exp2((lse - top) * LOG2_E), total = keys + fast_exp2((sink - top) * LOG2_E);
  lse = top + fast_log2(total) / LOG2_E;
  return keys * fast_reciprocal(total);
}

@end
@if layout.may_fail then
// Returns whether this lane's results can be trusted.
@end
@local result = layout.may_fail and "bool" or "void"
DEVICE ${result} store_rows(const Params &params, Block rows, const Softmax &softmax, const Output &output) {
  PerRow sum, inverse${key.sinks and ", lse" or ""};
  UNROLL for (int half = 0; half < 2; half++) {
    sum.at[half] = softmax.row_sum(output, half);
    inverse.at[half] = sum.at[half] == 0.f ? 0.f : fast_reciprocal(sum.at[half]);
@if key.sinks then
    lse.at[half] = softmax.log_sum_exp(params, sum.at[half], half);
    inverse.at[half] *= add_sink(sink_of(params, rows), lse.at[half]);
@end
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
@if key.sinks then
      store_lse(params, rows, half, lse.at[half]);
@else
      store_lse(params, rows, half, softmax.log_sum_exp(params, sum.at[half], half));
@end
@if layout.may_fail then
  bool trusted = ${probe and "fabsf(probe) < infinity()" or "true"};
  UNROLL for (int half = 0; half < 2; half++)
    trusted &= softmax.held(params, sum.at[half], half) | !row_exists(params, rows, lane_row(half));
  return trusted;
@end
}
