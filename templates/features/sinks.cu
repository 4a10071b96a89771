struct Sinks : Feature {
@if key.pass == "forward" then
  // The sink joins the LSE, and the keys keep their share of the output.
  DEVICE void on_result(const Params &params, Result &row) const {
    const float sink = load_float(params.sinks, row.head), top = fmaxf(row.lse, sink);
    if (top == -infinity()) return void(row.factor = 0.f);
    const float keys = fast_exp2((row.lse - top) * LOG2_E), total = keys + fast_exp2((sink - top) * LOG2_E);
    row.lse = top + fast_log2(total) / LOG2_E;
    row.factor *= keys * fast_reciprocal(total);
  }
@else
  template <class Join> DEVICE void extra_logits(const Params &params, int head, Join join) const {
    if (params.sinks) join(load_float(params.sinks, head));
  }

  DEVICE void on_delta(const Params &params, int head, float lse, float delta, float &share) const {
    if (params.sinks) share -= fast_exp2((load_float(params.sinks, head) - lse) * LOG2_E) * delta;
  }

  // A warp adds up one head's shares, in an order that never changes.
  DEVICE void finish(const Params &params, u32 cta, u32 ctas) const {
    constexpr u32 SHARES = BLOCK_M / 16;
    if (!params.d_sinks || thread_index() >= 32) return;
    ROLLED for (u32 head = cta; head < params.heads; head += ctas) {
      float sum = 0.f;
      for (u32 i = lane_index(); i < slots_per_head(params) * SHARES; i += 32)
        sum += load_float(slot_address(params, head * slots_per_head(params) + i / SHARES) + ROW_SHARES, i % SHARES);
      UNROLL for (int lanes = 1; lanes < 32; lanes *= 2) sum += shuffle_xor(sum, lanes);
      if (lane_index() == 0) store_float(params.d_sinks, head, sum);
    }
  }
@end
};
