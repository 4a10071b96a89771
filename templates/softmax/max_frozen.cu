@local narrow = layout.operand_format ~= "bf16"
${include("softmax/max.cu", { headroom = "0.f" })}
@if narrow then

${include("softmax/range_" .. layout.operand_format .. ".cu")}
@end

// Keeps the top that the edge tiles left. held() tells afterwards whether that was safe.
struct Max : AnyMax {
  DEVICE Decay steady(const Params &params, Scores &, Sum &, PerRow &shift) { return shift = shifts(params), Decay{}; }

  DEVICE bool held(const Params &params, float row_sum, int r) const {
    return (row_sum < 0x1p100f) & !is_huge(shift_for(params, origin(r)));
  }
@if narrow then

  // The format lacks the range to stay frozen for good. The weights are still whole in float32, and can be scaled.
  Range range;

  template <Step STEP> DEVICE bool must_thaw(const Weights &weights) const {
    return (STEP == STEADY || (STEP == EDGE && Range::WATCHES_EDGES)) && warp_any(range.is_left(weights));
  }

  DEVICE PerRow thaw(const Params &params, Scores &weights, Sum &sum) {
    const PerRow growth = range.growth_of(weights), before = shifts(params);
    PerRow factor;
    UNROLL for (int r = 0; r < PerRow::SIZE; r++) {
      top.at[r] += unscaled(params, fast_log2(growth.at[r]));
      factor.at[r] = fast_exp2(before.at[r] - shift_for(params, top.at[r]));
    }
    sum.scale(factor), weights.scale(factor);
    return factor;
  }
@end
};
