// One top for all 16 rows, because an MMA can rescale the output only by one factor for all of them. Its shift is a
// whole number, so that factor is a power of two.
DEVICE Decay share_top(const Params &params, float lane_maximum, PerRow before) {
  float highest = quad_max(lane_maximum);
  UNROLL for (int lanes = 4; lanes < 32; lanes *= 2) highest = fmaxf(highest, shuffle_xor(highest, lanes));
  const float whole = truncf(highest * params.scale_log2);
  Decay decay = {true, {}};
  UNROLL for (int half = 0; half < 2; half++) {
    decay.factor.at[half] = fast_exp2(before.at[half] - whole);
    top.at[half] = unscaled(params, whole);
  }
  whole_shift = whole;
  scale_sums(decay.factor);
  return decay;
}

// Edge tiles leave each row its own top.
DEVICE void begin_steady(const Params &params, Output &output) {
  const PerRow before = {{top.at[0] * params.scale_log2, top.at[1] * params.scale_log2}};
  scale_rows(output, share_top(params, fmaxf(top.at[0], top.at[1]), before).factor);
}

DEVICE Decay steady_step(const Params &params, Scores &scores) {
  const PerRow maxima = lane_maxima(scores);
  const float highest = fmaxf(maxima.at[0], maxima.at[1]);
  Decay decay = {false, {}};
  if (warp_any(highest * params.scale_log2 >= whole_shift + 1))
    decay = share_top(params, highest, {{whole_shift, whole_shift}});
  exponentiate<true>(params, scores, {{whole_shift + HEADROOM, whole_shift + HEADROOM}});
  return decay;
}

// A row far below its neighbours loses its weights to underflow, and then has a small sum.
DEVICE bool held(const Params &params, float row_sum, int half) const {
  constexpr float LEAST_SUM = ${key.dtype == "fp16" and "1.f" or "0x1p-60f"};
  return (row_sum >= LEAST_SUM) & (row_sum < infinity()) & !is_huge(shift_for(params, origin(half)));
}
