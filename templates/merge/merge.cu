// ---- Merge: joins results over separate keys, each weighted by its LSE. A thread takes eight columns of a row ----

// A part's weight is 2^(top x rate + log2_sum).
struct Part { float top, log2_sum, columns[8]; };

// `row` counts as the LSE does.
DEVICE Place place_of(const Params &params, u64 row) {
  const u64 head = row / params.q_length;
  return {int(head / params.heads), int(head % params.heads), int(row % params.q_length)};
}

// `Parts` says how parts are stored, and what is left to do to a whole row.
template <class Parts> DEVICE void merge_columns(const Params &params, Parts stored, Place place, u64 row, int column) {
  constexpr int AT_ONCE = Parts::AT_ONCE;  // parts whose loads are under way together
  const int count = stored.count(params);
  const u64 to = row_address(params.out, place, 0) + 2 * column;
  Part merged = {-infinity()};  // relative to the heaviest part so far
  float sum = 0.f;
  ROLLED for (int first = 0; first < count; first += AT_ONCE) {
    Part parts[AT_ONCE];
    UNROLL for (int i = 0; i < AT_ONCE; i++)
      parts[i] = stored.load(params, row, to - params.out.address, column, min(first + i, count - 1));
    if (first == 0 && Parts::is_filled(parts[0])) return;
    UNROLL for (int i = 0; i < AT_ONCE; i++) {
      // A part with no keys counts for nothing, whatever its columns hold.
      if (first + i >= count || parts[i].log2_sum == -infinity()) continue;
      const float lead = fmaf(parts[i].top - merged.top, Parts::rate(params), parts[i].log2_sum - merged.log2_sum);
      const float lesser = fast_exp2(-fabsf(lead)), decay = lead > 0 ? lesser : 1.f, weight = lead > 0 ? 1.f : lesser;
      if (lead > 0) merged.top = parts[i].top, merged.log2_sum = parts[i].log2_sum;
      sum = fmaf(sum, decay, weight);
      UNROLL for (int j = 0; j < 8; j++)
        merged.columns[j] = fmaf(merged.columns[j], decay, weight * parts[i].columns[j]);
    }
  }
  float inverse = sum == 0.f ? 0.f : fast_reciprocal(sum);
  float lse = fmaf(merged.top, Parts::scale(params), (merged.log2_sum + fast_log2(sum)) / LOG2_E);
  if (sum == 0.f) lse = -infinity();
  Parts::finish(params, place.head, row, inverse, lse);
  UNROLL for (float &value : merged.columns) value *= inverse;
  const float(&out)[8] = merged.columns;
  Words pairs;
  UNROLL for (int j = 0; j < 4; j++) pairs.at[j] = pack_pair<FORMAT>(out[2 * j], out[2 * j + 1]);
@if layout.has_residual then
  const u64 residuals =
      residuals_of({{out[0], out[1], out[2], out[3]}}) | u64(residuals_of({{out[4], out[5], out[6], out[7]}})) << 32;
  global_store_eight_if(params.out_residual, residual_address(params, place, 0) + column, residuals);
@end
  global_store_if(true, to, pairs);
  if (column == 0 && params.lse) store_float(params.lse, row, lse);
}

constexpr u32 MERGED_ROWS = ${layout.merged_rows}, MERGERS = ${layout.helper_threads};  // in a CTA

template <class Parts> DEVICE void merge_rows(const Params &params, u64 rows) {
  constexpr u32 PIECES = VALUE_DIM / 8;
  ROLLED for (u32 i = thread_index(); i < MERGED_ROWS * PIECES; i += MERGERS) {
    const u64 row = u64(cta_index()) * MERGED_ROWS + i / PIECES;
    if (row < rows) merge_columns(params, Parts(), place_of(params, row), row, i % PIECES * 8);
  }
}
