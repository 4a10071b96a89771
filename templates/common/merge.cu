// ---- Merge: joins results over separate keys, each weighted by its LSE. A thread takes eight columns of a row ----

struct Part { float lse, columns[8]; };

@if key.pass == "merge" then
DEVICE Part load_part(const Params &params, u64 row, u64 offset, int, int index) {
  const Words pairs = global_load(params.merged_outs.at[index] + offset);
  Part part = {load_float(params.merged_lses.at[index], row)};
  UNROLL for (int i = 0; i < 8; i++) part.columns[i] = from_half(pairs.at[i / 2] >> i % 2 * 16);
  return part;
}
@else
DEVICE Part load_part(const Params &params, u64 row, u64, int column, int index) {
  const u64 split = row * params.splits + index, from = params.partial_out + 4 * (split * VALUE_DIM + column);
  const Words words[2] = {global_load(from), global_load(from + 16)};
  Part part = {load_float(params.partial_lse, split)};
  UNROLL for (int i = 0; i < 8; i++) part.columns[i] = bits_to_float(words[i / 4].at[i % 4]);
  return part;
}
@end

// `row` counts as the LSE does.
DEVICE void merge_columns(const Params &params, u64 row, int column) {
  constexpr int AT_ONCE = 8;  // parts whose loads are under way together
  const u64 head = row / params.q_length;
  const Place place = {${key.ragged and "params.q_length" or "int(head / params.heads)"}, int(head % params.heads),
                       int(row % params.q_length)};
  const u64 to = row_address(params.out, place, 0) + 2 * column;
  float top = -infinity(), sum = 0.f, merged[8] = {};
  ROLLED for (int first = 0; first < params.splits; first += AT_ONCE) {
    Part parts[AT_ONCE];
    UNROLL for (int i = 0; i < AT_ONCE; i++)
      parts[i] = load_part(params, row, to - params.out.address, column, min(first + i, params.splits - 1));
    UNROLL for (int i = 0; i < AT_ONCE; i++) {
      // A part with no keys counts for nothing, whatever its columns hold. Some libraries mark it with plus infinity.
      if (first + i >= params.splits || fabsf(parts[i].lse) == infinity()) continue;
      const float higher = fmaxf(top, parts[i].lse);
      const float decay = fast_exp2((top - higher) * LOG2_E), weight = fast_exp2((parts[i].lse - higher) * LOG2_E);
      top = higher, sum = fmaf(sum, decay, weight);
      UNROLL for (int j = 0; j < 8; j++) merged[j] = fmaf(merged[j], decay, weight * parts[i].columns[j]);
    }
  }
  const float inverse = sum == 0.f ? 0.f : fast_reciprocal(sum);
  Words pairs;
  UNROLL for (int j = 0; j < 4; j++)
    pairs.at[j] = pack_pair<FORMAT>(merged[2 * j] * inverse, merged[2 * j + 1] * inverse);
  global_store_if(true, to, pairs);
  if (column == 0 && params.lse) store_float(params.lse, row, top + fast_log2(sum) / LOG2_E);
}

@local entry = key.pass == "merge" and symbol or "flasht_merge_splits"
KERNEL(${layout.helper_threads}, 1) void ${entry}(ARGUMENT(Params) params) {
  take_turn_in_stream();
  constexpr u32 ROWS = ${layout.merged_rows}, PIECES = VALUE_DIM / 8;
  const u64 rows = ${key.ragged and "1ull" or "u64(params.batch)"} * params.heads * params.q_length;
  ROLLED for (u32 i = thread_index(); i < ROWS * PIECES; i += ${layout.helper_threads}) {
    const u64 row = u64(cta_index()) * ROWS + i / PIECES;
    if (row < rows) merge_columns(params, row, i % PIECES * 8);
  }
}
