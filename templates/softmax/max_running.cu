${include("softmax/max.cu", { headroom = "0.f" })}

// Follows the maximum at every tile, as FlashAttention does.
struct Max : AnyMax {
  DEVICE Decay steady(const Params &params, Scores &scores, Sum &sum, PerRow &shift) {
    return raise<false>(params, scores, scores.lane_maxima(), sum, shift);
  }
};
