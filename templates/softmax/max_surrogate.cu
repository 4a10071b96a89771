@-- fp16's range goes to the rows below the top.
${include("softmax/max.cu", { headroom = key.dtype == "fp16" and "-13.f" or "0.f" })}

// The paper's method: one top for all of a warp's rows, because an MMA can rescale the output only by one factor for
// all of them. Its shift is a whole number, so that factor is a power of two.
struct Max : AnyMax {
  static constexpr bool IS_SHARED = true;
  float whole_shift = 0.f;

  static DEVICE float highest_of(PerRow rows) {
    UNROLL for (int r = 1; r < PerRow::SIZE; r++) rows.at[0] = fmaxf(rows.at[0], rows.at[r]);
    return rows.at[0];
  }

  DEVICE Decay share_top(const Params &params, float lane_maximum, PerRow before, Sum &sum) {
    float highest = lane_maximum;
    UNROLL for (int lanes = 1; lanes < 32; lanes *= 2) highest = fmaxf(highest, shuffle_xor(highest, lanes));
    const float whole = truncf(highest * params.scale_log2);
    Decay decay = {true};
    UNROLL for (int r = 0; r < PerRow::SIZE; r++) {
      decay.factor.at[r] = fast_exp2(before.at[r] - whole);
      top.at[r] = unscaled(params, whole);
    }
    whole_shift = whole;
    sum.scale(decay.factor);
    return decay;
  }

  // Edge tiles leave each row its own top.
  DEVICE Decay begin_steady(const Params &params, Sum &sum) {
    return share_top(params, highest_of(top), per_row([&](int r) { return top.at[r] * params.scale_log2; }), sum);
  }

  DEVICE Decay steady(const Params &params, Scores &scores, Sum &sum, PerRow &shift) {
    const float highest = highest_of(scores.lane_maxima());
    Decay decay = {};
    if (warp_any(highest * params.scale_log2 >= whole_shift + 1))
      decay = share_top(params, highest, PerRow::all(whole_shift), sum);
    shift = PerRow::all(whole_shift + HEADROOM);
    return decay;
  }

  // A row far below its neighbours loses its weights to underflow, and then has a small sum.
  DEVICE bool held(const Params &params, float row_sum, int r) const {
    constexpr float LEAST_SUM = ${key.dtype == "fp16" and "1.f" or "0x1p-60f"};
    return (row_sum >= LEAST_SUM) & (row_sum < infinity()) & !is_huge(shift_for(params, origin(r)));
  }
};
