@local lazy, surrogate, running = schedule.max == "lazy", schedule.max == "surrogate", schedule.max == "running"
@local tensorized, tf32_sum = (schedule.tensor_share or 0) > 0, schedule.row_sum == "tf32"
@-- Under a stale maximum the largest weight is not exactly 1, so the sum must add it as rounded.
@local sum_rounded = schedule.row_sum == "vector" and not running
@local sum_unrounded = schedule.row_sum == "vector" and running or tf32_sum
@local lane_sum, format = sum_rounded or sum_unrounded, layout.operand_format
@local banks_sum = key.e4m3 and not lane_sum
@-- What `flasht profile` compares with: steady tiles keep their MMAs and lose their vector work.
@local bare = key.instrument == "bare"
@local rate = "params.scale_log2" .. (layout.folds_descales and " * (STEADY ? gain.at[half_of(i)] : 1.f)" or "")
@local unless_bare = bare and "if (!STEADY) " or ""
// ---- Online softmax: max=${schedule.max}, row_sum=${schedule.row_sum} ----

// Past this, the rounding of top x scale would show in the weights, or overflow them.
constexpr float HUGE_SHIFT = 4096.f;
@if lazy then
constexpr float LAZY_GROWTH = ${key.e4m3 and "0.75f" or "8.f"};  // in log2 units
@end
// A row's top score gets the weight 2^-HEADROOM.
@if key.e4m3 then
constexpr float HEADROOM = -8.f;  // e4m3 goes up to 448, and its range is needed below the top
@elseif lazy and key.dtype == "bf16" then
constexpr float HEADROOM = LAZY_GROWTH;  // weights stay below 1, and cannot overflow the output
@elseif surrogate and key.dtype == "fp16" then
constexpr float HEADROOM = -13.f;  // fp16's range goes to the rows below the top
@else
constexpr float HEADROOM = 0.f;
@end
@if schedule.exp2_poly > 0 then

${include("softmax/exp2.cu")}
@end
@if tensorized then

${include("softmax/tensorized.cu")}
@end

DEVICE PerRow lane_maxima(const Scores &scores) {
  float chains[4];
  UNROLL for (int i = 0; i < Scores::SIZE; i++)
    chains[i % 4] = i < 4 ? scores.at[i] : fmaxf(chains[i % 4], scores.at[i]);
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
  PerRow top = {{-infinity(), -infinity()}};  // the unscaled score that the weights are relative to
@if surrogate then
  float whole_shift = 0.f;
@end
@if lane_sum then
  PerRow sum = {};  // this lane's share
@elseif banks_sum then
  PerRow sum = {};  // of the tiles before the last
@end
@if key.e4m3 then
  PerRow banked = {};  // what the bank must be multiplied by, or 0 while it is empty
@end
@if layout.has_e4m3 then
  float unit = 0.f;  // the descale that the output has yet to get
@end
@if layout.folds_descales then
  PerRow gain;  // the descales that a steady tile's scores have yet to get
@end
@if tf32_sum then
  TensorSum tensor_sum = {};
@end
@if tensorized then
  int eighths = 0;  // of its fragments that go to the tensor cores; known when compiling
@end

  static DEVICE float shift_for(const Params &params, float score) { return fmaf(score, params.scale_log2, HEADROOM); }
  static DEVICE float unscaled(const Params &params, float x) {
    return x * fast_reciprocal(fmaxf(params.scale_log2, 0x1p-126f));
  }
  static DEVICE bool is_huge(float shift) { return fabsf(shift) > HUGE_SHIFT; }
  DEVICE float origin(int half) const { return top.at[half] == -infinity() ? 0.f : top.at[half]; }
  DEVICE PerRow shifts(const Params &params) const {
    return {{shift_for(params, top.at[0]), shift_for(params, top.at[1])}};
  }

  DEVICE void scale_sums(PerRow factor) {
@if key.e4m3 then
    UNROLL for (int half = 0; half < 2; half++) banked.at[half] *= factor.at[half];
@end
@if lane_sum or banks_sum then
    UNROLL for (int half = 0; half < 2; half++) sum.at[half] *= factor.at[half];
@else
    // They are part of the output.
@end
@if tf32_sum then
    tensor_sum.scale(factor);
@end
  }

  // Moves `top` up to this tile's maxima, and says by how much to shift the scaled scores.
  template <bool FIRST> DEVICE Decay raise_top(const Params &params, Scores &scores, PerRow maxima, PerRow &shift) {
    Decay decay = {!FIRST, {}};
    if (FIRST) *this = Softmax();
    UNROLL for (int half = 0; half < 2; half++) {
      const float before = top.at[half];
      top.at[half] = fmaxf(before, quad_max(maxima.at[half]));
      if (!FIRST) decay.factor.at[half] = fast_exp2((before - origin(half)) * params.scale_log2);
      shift.at[half] = shift_for(params, origin(half));
    }
    if (!FIRST) scale_sums(decay.factor);
    if (warp_any(is_huge(shift.at[0]) || is_huge(shift.at[1]))) {
      UNROLL for (int i = 0; i < Scores::SIZE; i++) scores.at[i] -= origin(half_of(i));
      shift = {{HEADROOM, HEADROOM}};
    }
    return decay;
  }

  template <bool STEADY> DEVICE void exponentiate(const Params &params, Scores &scores, PerRow shift) {
    UNROLL for (int first = 0; first < Scores::SIZE; first += 4) {
      float *x = scores.at + first;
@if tensorized then
      const bool tensor = on_tensor_cores(eighths, first / 4);
      if (STEADY && tensor) tensor_multiply_add(x, params.scale_log2, -shift.at[0], -shift.at[1]);
@end
      ${tensorized and "else " or ""}${unless_bare}UNROLL for (int i = 0; i < 4; i++)
        x[i] = fmaf(x[i], ${rate}, -shift.at[half_of(i)]);
@if schedule.exp2_poly > 0 then
      ${unless_bare}UNROLL for (int i = 0; i < 4; i++)
        x[i] = (first + i) * CUBICS % 8 < CUBICS ? polynomial_exp2(x[i]) : fast_exp2(x[i]);
@else
      ${unless_bare}UNROLL for (int i = 0; i < 4; i++) x[i] = fast_exp2(x[i]);
@end
@if tf32_sum then
      if (tensor) tensor_sum.add(x);
@end
@if sum_unrounded then
      ${tf32_sum and "else " or ""}${unless_bare}sum.at[0] += x[0] + x[1], sum.at[1] += x[2] + x[3];
@end
    }
@if sum_unrounded then
    pin(sum.at);
@end
  }

  // Exponentiates any tile, whatever its scores.
  template <bool FIRST, bool STEADY = false> DEVICE Decay exact_step(const Params &params, Scores &scores) {
    PerRow shift;
    const Decay decay = raise_top<FIRST>(params, scores, lane_maxima(scores), shift);
    exponentiate<STEADY>(params, scores, shift);
    return decay;
  }

@if bare then
  DEVICE void begin_steady(const Params &, Output &) {}
  DEVICE bool held(const Params &, float, int) const { return true; }
  DEVICE Decay steady_step(const Params &params, Scores &scores) {
    exponentiate<true>(params, scores, shifts(params));
    return {false, {}};
  }
@else
  ${include("softmax/max_" .. schedule.max .. ".cu")}
@end

  static DEVICE void pack(const Scores &scores, Weights &weights) {
@if key.e4m3 then
    // This takes the keys in another order than the MMA numbers them, and V is transposed to match.
    UNROLL for (int i = 0; i < Weights::SIZE; i++) {
      const float *x = scores.at + i / 2 * 8 + i % 2 * 2;
      weights.at[i] = pack_e4m3(x[0], x[1], x[4], x[5]);
    }
@else
    UNROLL for (int i = 0; i < Weights::SIZE; i++)
      weights.at[i] = pack_pair<FORMAT>(scores.at[2 * i], scores.at[2 * i + 1]);
@end
  }

  // Ends a step, once the product that reads the previous weights is done.
  template <bool STEADY>
  DEVICE void finish_step(const Params &params, Decay decay, Scores &scores, Weights &weights, Output &output) {
@if surrogate and tensorized then
    if (decay.needed)
      UNROLL for (int first = 0; first < Output::SIZE; first += 4) {
        if (STEADY && on_tensor_cores(eighths, first / 4))
          tensor_multiply_add(output.at + first, decay.factor.at[0], 0.f, 0.f);
        else UNROLL for (int i = first; i < first + 4; i++) output.at[i] *= decay.factor.at[half_of(i)];
      }
@else
    if (decay.needed) scale_rows(output, decay.factor);
@end
    pack(scores, weights);
@if schedule.max == "frozen" and format ~= "bf16" and not bare then
@  local edges_follow = key.e4m3 and (key.window or key.chunk)
    if (${edges_follow and "" or "STEADY && "}warp_any(leaves_range(weights))) {
      thaw(params, scores, output);
      pack(scores, weights);
    }
@end
@if sum_rounded then
    ${unless_bare}UNROLL for (int i = 0; i < Weights::SIZE; i++)
      sum.at[i % 2] += unpack_pair<FORMAT>(weights.at[i], false) + unpack_pair<FORMAT>(weights.at[i], true);
@end
  }

  DEVICE float row_sum(const Output &output, int half) const {
@if lane_sum then
    const float pair = sum.at[half] + shuffle_xor(sum.at[half], 1);
    return pair + shuffle_xor(pair, 2)${tf32_sum and " + tensor_sum.total(half)" or ""};
@else
    return output.at[SUM_COLUMN / 2 + 2 * half]${banks_sum and " + sum.at[half]" or ""};
@end
  }

  DEVICE float log_sum_exp(const Params &params, float row_sum, int half) const {
    return fmaf(origin(half), fabsf(params.scale), (fast_log2(row_sum) + HEADROOM) * 0.69314718f);
  }
};
