${include_all({ "basics.cu", "merge/merge.cu" })}

// The caller's parts are laid out as the result is.
struct GivenParts {
  static constexpr int AT_ONCE = 8;
  static DEVICE int count(const Params &params) { return params.splits; }
  static DEVICE float rate(const Params &) { return LOG2_E; }
  static DEVICE float scale(const Params &) { return 1.f; }
  static DEVICE bool is_filled(const Part &) { return false; }
  static DEVICE void finish(const Params &, int, u64, float &, float &) {}

  static DEVICE Part load(const Params &params, u64 row, u64 offset, int, int index) {
    const Words pairs = global_load(params.merged_outs.at[index] + offset);
    const float lse = load_float(params.merged_lses.at[index], row);
    // Some libraries mark a part that has no keys with plus infinity.
    Part part = {lse, fabsf(lse) == infinity() ? -infinity() : 0.f};
    UNROLL for (int i = 0; i < 8; i++) part.columns[i] = from_half(pairs.at[i / 2] >> i % 2 * 16);
    return part;
  }
};

KERNEL(MERGERS, 1) void ${symbol}(ARGUMENT(Params) params) {
  await_predecessor(params);
  merge_rows<GivenParts>(params, u64(params.batch) * params.heads * params.q_length);
}
