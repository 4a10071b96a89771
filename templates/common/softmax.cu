@local frozen, lazy = schedule.max == "frozen", schedule.max == "lazy"
@local vector_sum = schedule.row_sum == "vector"
@-- Under a stale maximum the largest weight is not exactly 1, so the sum must add it as rounded.
@local sum_rounded, sum_unrounded = vector_sum and (frozen or lazy), vector_sum and not (frozen or lazy)
// ---- Online softmax: ${schedule.max} maximum, row sum on the ${vector_sum and "vector units" or "tensor cores"} ----

// Past this, the rounding of top x scale would show in the weights, or overflow them.
constexpr float HUGE_SHIFT = 4096.f;
@if lazy then
constexpr float LAZY_GROWTH = 8.f;  // in log2 units
@end
// Weights are 2^-HEADROOM at the row's top score${lazy and key.dtype == "bf16" and ", so they stay below 1 and cannot overflow the output" or ""}.
constexpr float HEADROOM = ${lazy and key.dtype == "bf16" and "LAZY_GROWTH" or "0.f"};
@if schedule.exp2_poly > 0 then

${include("common/exp2.cu")}
@end

DEVICE PerRow lane_maxima(const Scores &scores) {
  float chains[4];
  UNROLL for (int i = 0; i < Scores::SIZE; i++) chains[i % 4] = i < 4 ? scores.at[i] : fmaxf(chains[i % 4], scores.at[i]);
  return {{fmaxf(chains[0], chains[1]), fmaxf(chains[2], chains[3])}};
}

DEVICE float quad_max(float value) {
  value = fmaxf(value, shuffle_xor(value, 1));
  return fmaxf(value, shuffle_xor(value, 2));
}

template <int COLUMNS> DEVICE void scale_rows(Fragment<COLUMNS> &fragment, PerRow factor) {
  UNROLL for (int i = 0; i < fragment.SIZE; i++) fragment.at[i] *= factor.at[half_of(i)];
}

// What the output so far must be multiplied by, once the tensor cores have let go of it.
struct Decay {
  bool needed;
  PerRow factor;
};

struct Softmax {
  PerRow top;  // the unscaled score that the weights are relative to
@if vector_sum then
  PerRow sum;  // this lane's share
@end

  static DEVICE float shift_for(const Params &params, float score) { return fmaf(score, params.scale_log2, HEADROOM); }
  static DEVICE bool is_huge(float shift) { return fabsf(shift) > HUGE_SHIFT; }
  DEVICE float origin(int half) const { return top.at[half] == -infinity() ? 0.f : top.at[half]; }
  DEVICE PerRow shifts(const Params &params) const { return {{shift_for(params, top.at[0]), shift_for(params, top.at[1])}}; }

  // Moves `top` up to this tile's maxima, and says by how much to shift the scaled scores.
  template <bool FIRST> DEVICE Decay raise_top(const Params &params, Scores &scores, PerRow maxima, PerRow &shift) {
    Decay decay = {!FIRST, {{0.f, 0.f}}};
    UNROLL for (int half = 0; half < 2; half++) {
      const float before = top.at[half], highest = quad_max(maxima.at[half]);
      top.at[half] = FIRST ? highest : fmaxf(before, highest);
      if (!FIRST) decay.factor.at[half] = fast_exp2((before - origin(half)) * params.scale_log2);
      shift.at[half] = shift_for(params, origin(half));
@if vector_sum then
      sum.at[half] = FIRST ? 0.f : sum.at[half] * decay.factor.at[half];
@end
    }
    if (warp_any(is_huge(shift.at[0]) || is_huge(shift.at[1]))) {
      UNROLL for (int i = 0; i < Scores::SIZE; i++) scores.at[i] -= origin(half_of(i));
      shift = {{HEADROOM, HEADROOM}};
    }
    return decay;
  }

  DEVICE void exponentiate(const Params &params, Scores &scores, PerRow shift) {
    UNROLL for (int i = 0; i < Scores::SIZE; i++) {
      const float x = fmaf(scores.at[i], params.scale_log2, -shift.at[half_of(i)]);
@if schedule.exp2_poly > 0 then
      scores.at[i] = i * ${schedule.exp2_poly} % 8 < ${schedule.exp2_poly} ? polynomial_exp2(x) : fast_exp2(x);
@else
      scores.at[i] = fast_exp2(x);
@end
    }
@if sum_unrounded then
    UNROLL for (int i = 0; i < Scores::SIZE; i += 2) sum.at[half_of(i)] += scores.at[i] + scores.at[i + 1];
    pin(sum.at);
@end
  }

  // Exponentiates any tile, whatever its scores.
  template <bool FIRST> DEVICE Decay exact_step(const Params &params, Scores &scores) {
    PerRow shift;
    const Decay decay = raise_top<FIRST>(params, scores, lane_maxima(scores), shift);
    exponentiate(params, scores, shift);
    return decay;
  }

@if frozen then
  // Keeps the top that the edge tiles left. held() tells afterwards whether that was safe.
  DEVICE Decay steady_step(const Params &params, Scores &scores) {
    exponentiate(params, scores, shifts(params));
    return {false, {}};
  }
@elseif lazy then
  // Keeps the top until some row of the warp outgrows it.
  DEVICE Decay steady_step(const Params &params, Scores &scores) {
    const PerRow maxima = lane_maxima(scores);
    PerRow shift = shifts(params);
    bool stale = false;
    UNROLL for (int half = 0; half < 2; half++)
      stale |= (maxima.at[half] - top.at[half]) * params.scale_log2 > LAZY_GROWTH || is_huge(shift.at[half]);
    Decay decay = {false, {}};
    if (warp_any(stale)) decay = raise_top<false>(params, scores, maxima, shift);
    exponentiate(params, scores, shift);
    return decay;
  }
@else
  DEVICE Decay steady_step(const Params &params, Scores &scores) { return exact_step<false>(params, scores); }
@end

  static DEVICE void pack(const Scores &scores, Weights &weights) {
    UNROLL for (int i = 0; i < Weights::SIZE; i++)
      weights.at[i] = pack_pair<FORMAT>(scores.at[2 * i], scores.at[2 * i + 1]);
  }
@if frozen and key.dtype == "fp16" then

  // A sum of products is the cheapest test for an infinity: one instruction covers four weights.
  static DEVICE bool near_overflow(const Weights &weights) {
    u32 sums[2] = {0, 0};
    UNROLL for (int i = 0; i < Weights::SIZE; i += 2) sums[i / 2 % 2] = fma_fp16_pairs(weights.at[i], weights.at[i + 1], sums[i / 2 % 2]);
    const u32 exponents = fma_fp16_pairs(sums[0], 0x3c003c00, sums[1]) & 0x7c007c00;
    return (exponents + 0x04000400) & 0x80008000;
  }

  // fp16 lacks the range to stay frozen for good. The weights are still whole in float32: scale them down.
  DEVICE void thaw(const Params &params, Scores &scores, Output &output) {
    const PerRow maxima = lane_maxima(scores), before = shifts(params);
    PerRow factor;
    UNROLL for (int half = 0; half < 2; half++) {
      top.at[half] += fast_log2(fmaxf(quad_max(maxima.at[half]), 1.f)) * fast_reciprocal(fmaxf(params.scale_log2, 0x1p-126f));
      factor.at[half] = fast_exp2(before.at[half] - shift_for(params, top.at[half]));
@  if vector_sum then
      sum.at[half] *= factor.at[half];
@  end
    }
    scale_rows(scores, factor);
    scale_rows(output, factor);
  }
@end

  // Ends a step, once the product that reads the previous weights is done.
  template <bool STEADY> DEVICE void finish_step(const Params &params, Decay decay, Scores &scores, Weights &weights, Output &output) {
    if (decay.needed) scale_rows(output, decay.factor);
    pack(scores, weights);
@if frozen and key.dtype == "fp16" then
    if (STEADY && warp_any(near_overflow(weights))) {
      thaw(params, scores, output);
      pack(scores, weights);
    }
@end
@if sum_rounded then
    UNROLL for (int i = 0; i < Weights::SIZE; i++) sum.at[i % 2] += sum_of_pair<FORMAT>(weights.at[i]);
@end
  }

  DEVICE float row_sum(const Output &output, int half) const {
@if vector_sum then
    const float pair = sum.at[half] + shuffle_xor(sum.at[half], 1);
    return pair + shuffle_xor(pair, 2);
@else
    return output.at[SUM_COLUMN / 2 + 2 * half];
@end
  }

  DEVICE float log_sum_exp(const Params &params, float row_sum, int half) const {
    return fmaf(origin(half), fabsf(params.scale), (fast_log2(row_sum) + HEADROOM) * 0.69314718f);
  }
@if frozen then

  DEVICE bool held(const Params &params, PerRow sums) const {
    return (sums.at[0] + sums.at[1] < 0x1p100f) & !is_huge(shift_for(params, fmaxf(fabsf(origin(0)), fabsf(origin(1)))));
  }
@end
};
