${include("merge/merge.cu")}

// ---- Splits: each share of a row's keys leaves its result in the workspace, in float32, for a kernel after ----

DEVICE u64 partial_index(const Params &params, Block rows, int down) {
@if layout.plans then
  if (is_planned(params)) return rows.split * BLOCK_M + (u32)rows.row % BLOCK_M + down;
@end
  return lse_index(params, rows, down) * params.splits + rows.split;
}

// They stay apart, since a huge LSE would lose the sum.
DEVICE void store_top_and_sum(const Params &params, u64 split, float top, float log2_sum) {
  store_float(params.partial_lse, 2 * split, top), store_float(params.partial_lse, 2 * split + 1, log2_sum);
}

// Returns a number that is finite unless the output overflowed.
DEVICE float store_split(const Params &params, Block rows, const Softmax &softmax, const Output &output, PerRow sum,
                         PerRow factor) {
@if layout.by_rows then
  const u64 split = partial_index(params, rows, lane_index());
  const bool exists = row_exists(params, rows, lane_index());
  if (exists) store_top_and_sum(params, split, softmax.max.origin(0), fast_log2(sum.at[0]) + HEADROOM);
  return output.store_whole(exists, params.partial_out + 4 * split * VALUE_DIM, factor.at[0]);
@else
  UNROLL for (int r = 0; r < PerRow::SIZE; r++) {
    const float top = softmax.max.origin(r), log2_sum = fast_log2(sum.at[r]) + HEADROOM;
    if (!row_exists(params, rows, Output::lane_row(r))) continue;
    const u64 split = partial_index(params, rows, Output::lane_row(r));
    if (Output::lane_column() == 0 && first_column_of(rows) == 0) store_top_and_sum(params, split, top, log2_sum);
    const u64 to = params.partial_out + 4 * (split * VALUE_DIM + first_column_of(rows) + Output::lane_column());
    const auto bits = [&](int i) { return u64(float_to_bits(output.at[i] * factor.at[r])); };
    UNROLL for (int i = 0; i < Output::VALUES; i += 2)
      if (Output::row_of(i) == r) global_store_eight_if(true, to + 4 * Output::column_of(i), bits(i) | bits(i + 1) << 32);
  }
  float probe = 0.f;
  UNROLL for (int i = 0; i < Output::VALUES; i++) probe = fmaf(output.at[i], 0.f, probe);
  return probe;
@end
}

DEVICE Part load_partial(const Params &params, u64 split, int column) {
  const u64 from = params.partial_out + 4 * (split * VALUE_DIM + column);
  const Words words[2] = {global_load(from), global_load(from + 16)};
  Part part = {load_float(params.partial_lse, 2 * split), load_float(params.partial_lse, 2 * split + 1)};
  UNROLL for (int i = 0; i < 8; i++) part.columns[i] = bits_to_float(words[i / 4].at[i % 4]);
  return part;
}

struct SplitParts {
  static constexpr int AT_ONCE = 8;
  static DEVICE int count(const Params &params) { return params.splits; }
  static DEVICE float rate(const Params &params) { return params.scale_log2; }
  static DEVICE float scale(const Params &params) { return fabsf(params.scale); }
  static DEVICE bool is_filled(const Part &first) { return float_to_bits(first.top) == FILLED; }

  static DEVICE void finish(const Params &params, int head, u64 index, float &factor, float &lse) {
    Result row = {head, index, true, factor, lse};
    Features().on_result(params, row);
    factor = row.factor, lse = row.lse;
  }

  static DEVICE Part load(const Params &params, u64 row, u64, int column, int index) {
    return load_partial(params, row * params.splits + index, column);
  }
};

KERNEL(MERGERS, 1) void flasht_merge_splits(ARGUMENT(Params) params) {
  await_predecessor(params);
  const u32 stamp = global_load_latest(stamp_address(params));  // looked at last, so that nothing waits for it
  const u64 rows = ${key.ragged and "1ull" or "u64(params.batch)"} * params.heads * params.q_length;
  merge_rows<SplitParts>(params, rows);
  const u64 row = u64(cta_index()) * MERGED_ROWS + thread_index();
  if (cta_any(stamp != (u32)params.call) && thread_index() < MERGED_ROWS && row < rows)
    give_up_workspace(params), fill_query(params, place_of(params, row), true);
}
