// Keeps the top until some row of the warp outgrows it.
DEVICE Decay steady_step(const Params &params, Scores &scores) {
  const PerRow maxima = lane_maxima(scores);
  PerRow shift = shifts(params);
  bool stale = false;
  UNROLL for (int half = 0; half < 2; half++)
    stale |= (maxima.at[half] - top.at[half]) * params.scale_log2 > LAZY_GROWTH || is_huge(shift.at[half]);
  Decay decay = {false, {}};
  if (warp_any(stale)) decay = raise_top<false>(params, scores, maxima, shift);
  exponentiate<true>(params, scores, shift);
  return decay;
}
