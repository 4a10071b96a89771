@local bare = key.instrument == "bare"
@local vector_sum = schedule.max == "running" and "unrounded" or "rounded"
@local choices = {
@  "softmax/exp_" .. (schedule.exp2_poly > 0 and "cubic" or "native") .. ".cu",
@  "softmax/share_" .. ((schedule.tensor_share or 0) > 0 and "tf32" or "none") .. ".cu",
@  "softmax/sum_" .. (({ vector = vector_sum, tf32 = "tf32" })[schedule.row_sum] or "product") .. ".cu",
@  "softmax/max_" .. (bare and "bare" or schedule.max) .. ".cu",
@}
// ---- Online softmax. Each of its choices is a small type: Exp, Share, Sum and Max ----

// What the output so far must be multiplied by, once the tensor cores have let go of it.
struct Decay {
  bool needed;
  PerRow factor;
  int eighths;  // of it that tensor cores may scale, because all rows have the same factor
};

${include("softmax/sum.cu")}

${include_all(choices)}

struct Softmax {
  // For `flasht profile` to compare with, steady tiles may keep their MMAs and lose their vector work.
  static constexpr bool IS_BARE = ${bare};
  Max max;
  Sum sum;
  Share share;

  // Turns a tile's scores, times `gain`, into weights. `early` is told the decay before the exponentials begin.
  template <Step STEP, class... Early> DEVICE Decay step(const Params &params, Scores &scores, PerRow gain, Early... early) {
    if (STEP == FIRST) max = {}, sum = {};
    PerRow shift;
    Decay decay = STEP == STEADY ? max.steady(params, scores, sum, shift)
                                 : max.raise<STEP == FIRST>(params, scores, scores.lane_maxima(), sum, shift);
    if (STEP == STEADY && Max::IS_SHARED) decay.eighths = share.eighths;
    (early(decay), ...);
    exponentiate<STEP == STEADY>(params, scores, gain, shift);
    return decay;
  }

  template <bool STEADY> DEVICE void exponentiate(const Params &params, Scores &scores, PerRow gain, PerRow shift) {
    constexpr bool SKIPS = IS_BARE && STEADY;
    UNROLL for (int first = 0; first < Scores::SIZE; first += 4) {
      float *x = scores.at + first;
      const bool shared = share.takes(first / 4);
@if layout.by_rows then
      UNROLL for (int i = 0; i < 4 && !SKIPS; i += 2) {
        const Pair scaled = fma_pairs({x[i], x[i + 1]}, both(params.scale_log2 * gain.at[0]), both(-shift.at[0]));
        const Pair weights = Exp::of(scaled, (first + i) / 2);
        x[i] = weights.low, x[i + 1] = weights.high;
      }
@else
      if (STEADY && shared) share.multiply_add(x, params.scale_log2, shift);
      else if (!SKIPS) UNROLL for (int i = 0; i < 4; i++)
        x[i] = fmaf(x[i], params.scale_log2 * gain.at[Scores::row_of(i)], -shift.at[Scores::row_of(i)]);
      if (!SKIPS) UNROLL for (int i = 0; i < 4; i++) x[i] = Exp::of(x[i], first + i);
@end
      if (shared && Sum::TAKES_SHARE) sum.add_share(x);
      else if (!SKIPS) sum.add_four(x);
    }
    sum.end_tile();
  }

  // Whether the rounded weights have left their format's range. thaw() then scales them, to be rounded again.
  template <Step STEP> DEVICE bool must_thaw(const Weights &weights) const { return max.must_thaw<STEP>(weights); }
  DEVICE PerRow thaw(const Params &params, Scores &weights) { return max.thaw(params, weights, sum); }

  template <Step STEP> DEVICE void add_rounded(const Weights &weights) {
    if (!(IS_BARE && STEP == STEADY)) sum.add_rounded(weights);
  }

  DEVICE float log_sum_exp(const Params &params, float row_sum, int r) const {
    return fmaf(max.origin(r), fabsf(params.scale), (fast_log2(row_sum) + HEADROOM) * 0.69314718f);
  }
};
