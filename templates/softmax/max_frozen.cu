// Keeps the top that the edge tiles left. held() tells afterwards whether that was safe.
DEVICE Decay steady_step(const Params &params, Scores &scores) {
  exponentiate<true>(params, scores, shifts(params));
  return {false, {}};
}

DEVICE bool held(const Params &params, float row_sum, int half) const {
  return (row_sum < 0x1p100f) & !is_huge(shift_for(params, origin(half)));
}
@if key.e4m3 then

${include("softmax/thaw_e4m3.cu")}
@elseif key.dtype == "fp16" then

// A sum of products is the cheapest test for an infinity: one instruction covers four weights.
static DEVICE bool leaves_range(const Weights &weights) {
  u32 sums[2] = {0, 0};
  UNROLL for (int i = 0; i < Weights::SIZE; i += 2)
    sums[i / 2 % 2] = fma_fp16_pairs(weights.at[i], weights.at[i + 1], sums[i / 2 % 2]);
  constexpr u32 FP16_ONES = 0x3c003c00, EXPONENTS = 0x7c007c00, EXPONENT_STEPS = 0x04000400, CARRIES = 0x80008000;
  return ((fma_fp16_pairs(sums[0], FP16_ONES, sums[1]) & EXPONENTS) + EXPONENT_STEPS) & CARRIES;
}

// What each row's weights must be divided by.
static DEVICE PerRow growth_of(const Scores &scores) {
  const PerRow maxima = lane_maxima(scores);
  return {{fmaxf(quad_max(maxima.at[0]), 1.f), fmaxf(quad_max(maxima.at[1]), 1.f)}};
}
@end
@if layout.operand_format ~= "bf16" then

// The format lacks the range to stay frozen for good. The weights are still whole in float32: scale them.
DEVICE void thaw(const Params &params, Scores &scores, Output &output) {
  const PerRow growth = growth_of(scores), before = shifts(params);
  PerRow factor;
  UNROLL for (int half = 0; half < 2; half++) {
    top.at[half] += unscaled(params, fast_log2(growth.at[half]));
    factor.at[half] = fast_exp2(before.at[half] - shift_for(params, top.at[half]));
  }
  scale_sums(factor);
  scale_rows(scores, factor);
  scale_rows(output, factor);
}
@end
