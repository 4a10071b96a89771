// ---- Merge: joins results over separate keys, each weighted by its LSE. A thread takes eight columns of a row ----

// A part's weight is 2^(top x rate + log2_sum).
struct Part { float top, log2_sum, columns[8]; };

@if key.pass == "merge" then
DEVICE float rate_of(const Params &) { return LOG2_E; }
DEVICE float scale_of(const Params &) { return 1.f; }

DEVICE Part load_part(const Params &params, u64 row, u64 offset, int, int index) {
  const Words pairs = global_load(params.merged_outs.at[index] + offset);
  const float lse = load_float(params.merged_lses.at[index], row);
  // Some libraries mark a part that has no keys with plus infinity.
  Part part = {lse, fabsf(lse) == infinity() ? -infinity() : 0.f};
  UNROLL for (int i = 0; i < 8; i++) part.columns[i] = from_half(pairs.at[i / 2] >> i % 2 * 16);
  return part;
}
@else
DEVICE float rate_of(const Params &params) { return params.scale_log2; }
DEVICE float scale_of(const Params &params) { return fabsf(params.scale); }

DEVICE Part load_part(const Params &params, u64 row, u64, int column, int index) {
  const u64 split = row * params.splits + index, from = params.partial_out + 4 * (split * VALUE_DIM + column);
  const Words words[2] = {global_load(from), global_load(from + 16)};
  Part part = {load_float(params.partial_lse, 2 * split), load_float(params.partial_lse, 2 * split + 1)};
  UNROLL for (int i = 0; i < 8; i++) part.columns[i] = bits_to_float(words[i / 4].at[i % 4]);
  return part;
}
@end

// `row` counts as the LSE does.
DEVICE Place place_of(const Params &params, u64 row) {
  const u64 head = row / params.q_length;
  return {int(head / params.heads), int(head % params.heads), int(row % params.q_length)};
}

DEVICE void merge_columns(const Params &params, u64 row, int column) {
  constexpr int AT_ONCE = 8;  // parts whose loads are under way together
  const Place place = place_of(params, row);
  const u64 to = row_address(params.out, place, 0) + 2 * column;
  Part merged = {-infinity()};  // relative to the heaviest part so far
  float sum = 0.f;
  ROLLED for (int first = 0; first < params.splits; first += AT_ONCE) {
    Part parts[AT_ONCE];
    UNROLL for (int i = 0; i < AT_ONCE; i++)
      parts[i] = load_part(params, row, to - params.out.address, column, min(first + i, params.splits - 1));
@if key.pass ~= "merge" then
    if (first == 0 && float_to_bits(parts[0].top) == FILLED) return;
@end
    UNROLL for (int i = 0; i < AT_ONCE; i++) {
      // A part with no keys counts for nothing, whatever its columns hold.
      if (first + i >= params.splits || parts[i].log2_sum == -infinity()) continue;
      const float lead = fmaf(parts[i].top - merged.top, rate_of(params), parts[i].log2_sum - merged.log2_sum);
      const float lesser = fast_exp2(-fabsf(lead)), decay = lead > 0 ? lesser : 1.f, weight = lead > 0 ? 1.f : lesser;
      if (lead > 0) merged.top = parts[i].top, merged.log2_sum = parts[i].log2_sum;
      sum = fmaf(sum, decay, weight);
      UNROLL for (int j = 0; j < 8; j++)
        merged.columns[j] = fmaf(merged.columns[j], decay, weight * parts[i].columns[j]);
    }
  }
  float inverse = sum == 0.f ? 0.f : fast_reciprocal(sum);
  float lse = fmaf(merged.top, scale_of(params), (merged.log2_sum + fast_log2(sum)) / LOG2_E);
  if (sum == 0.f) lse = -infinity();
@if layout.offsets_lse then
  if (sum != 0.f) lse += load_float(params.score_offsets, row);
@end
@if key.sinks then
  inverse *= add_sink(load_float(params.sinks, place.head), lse);
@end
  Words pairs;
  UNROLL for (int j = 0; j < 4; j++)
    pairs.at[j] = pack_pair<FORMAT>(merged.columns[2 * j] * inverse, merged.columns[2 * j + 1] * inverse);
  global_store_if(true, to, pairs);
  if (column == 0 && params.lse) store_float(params.lse, row, lse);
}

@local entry = key.pass == "merge" and symbol or "flasht_merge_splits"
KERNEL(${layout.helper_threads}, 1) void ${entry}(ARGUMENT(Params) params) {
  await_predecessor(params);
@if key.pass ~= "merge" then
  const u32 stamp = global_load_latest(stamp_address(params));  // looked at last, so that nothing waits for it
@end
  constexpr u32 ROWS = ${layout.merged_rows}, PIECES = VALUE_DIM / 8;
  const u64 rows = ${key.ragged and "1ull" or "u64(params.batch)"} * params.heads * params.q_length;
  ROLLED for (u32 i = thread_index(); i < ROWS * PIECES; i += ${layout.helper_threads}) {
    const u64 row = u64(cta_index()) * ROWS + i / PIECES;
    if (row < rows) merge_columns(params, row, i % PIECES * 8);
  }
@if key.pass ~= "merge" then
  const u64 row = u64(cta_index()) * ROWS + thread_index();
  if (cta_any(stamp != (u32)params.call) && thread_index() < ROWS && row < rows)
    give_up_workspace(params), fill_query(params, place_of(params, row), true);
@end
}
