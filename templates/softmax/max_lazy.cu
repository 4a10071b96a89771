constexpr float LAZY_GROWTH = ${layout.operand_format == "e4m3" and "0.75f" or "8.f"};  // in log2 units
@-- bf16's weights stay below 1, and so cannot overflow the output.
${include("softmax/max.cu", { headroom = key.dtype == "bf16" and "LAZY_GROWTH" or "0.f" })}

// Keeps the top until some row of the warp outgrows it.
struct Max : AnyMax {
  DEVICE Decay steady(const Params &params, Scores &scores, Sum &sum, PerRow &shift) {
    const PerRow maxima = scores.lane_maxima();
    shift = shifts(params);
    bool stale = false;
    UNROLL for (int r = 0; r < PerRow::SIZE; r++)
      stale |= (maxima.at[r] - top.at[r]) * params.scale_log2 > LAZY_GROWTH || is_huge(shift.at[r]);
    Decay decay = {};
    if (warp_any(stale)) decay = raise<false>(params, scores, maxima, sum, shift);
    return decay;
  }
};
