// A row's top score gets the weight 2^-HEADROOM.
@if layout.operand_format == "e4m3" then
constexpr float HEADROOM = -8.f;  // e4m3 goes up to 448, and its range is needed below the top
@else
constexpr float HEADROOM = ${headroom};
@end

// The exact step, which edge tiles take whatever the kind of maximum. Each kind adds steady(), and hides what else it
// needs. Both steps give the shift of the scaled scores, and keep the sum in their units.
struct AnyMax {
  static constexpr bool IS_SHARED = false;  // between a warp's rows
  static constexpr float HUGE_SHIFT = 4096.f;  // past this, the rounding of top x scale would show in the weights
  PerRow top = PerRow::all(-infinity());  // the unscaled score that the weights are relative to

  static DEVICE float shift_for(const Params &params, float score) { return fmaf(score, params.scale_log2, HEADROOM); }
  static DEVICE float unscaled(const Params &params, float x) {
    return x * fast_reciprocal(fmaxf(params.scale_log2, 0x1p-126f));
  }
  static DEVICE bool is_huge(float shift) { return fabsf(shift) > HUGE_SHIFT; }
  DEVICE float origin(int r) const { return top.at[r] == -infinity() ? 0.f : top.at[r]; }
  DEVICE PerRow shifts(const Params &params) const {
    return per_row([&](int r) { return shift_for(params, top.at[r]); });
  }

  // Moves `top` up to this tile's maxima.
  template <bool FIRST>
  DEVICE Decay raise(const Params &params, Scores &scores, PerRow maxima, Sum &sum, PerRow &shift) {
    Decay decay = {!FIRST};
    UNROLL for (int r = 0; r < PerRow::SIZE; r++) {
      const float before = top.at[r];
      top.at[r] = fmaxf(before, Scores::row_max(maxima.at[r]));
      if (!FIRST) decay.factor.at[r] = fast_exp2((before - origin(r)) * params.scale_log2);
      shift.at[r] = shift_for(params, origin(r));
    }
    if (!FIRST) sum.scale(decay.factor);
    if (warp_any(any_row([&](int r) { return is_huge(shift.at[r]); }))) {
@if features.have.isolates_rows then
      const PerRow taken = per_row([&](int r) { return is_huge(shift.at[r]) ? origin(r) : 0.f; });
      UNROLL for (int i = 0; i < Scores::SIZE; i++) scores.at[i] -= taken.at[Scores::row_of(i)];
      shift = per_row([&](int r) { return is_huge(shift.at[r]) ? HEADROOM : shift.at[r]; });
@else
      UNROLL for (int i = 0; i < Scores::SIZE; i++) scores.at[i] -= origin(Scores::row_of(i));
      shift = PerRow::all(HEADROOM);
@end
    }
    return decay;
  }

  DEVICE Decay begin_steady(const Params &, Sum &) { return {}; }
  template <Step> DEVICE bool must_thaw(const Weights &) const { return false; }
  DEVICE PerRow thaw(const Params &, Scores &, Sum &) { return {}; }

  // Whether the steady steps turned out to be safe for a row.
  DEVICE bool held(const Params &, float row_sum, int r) const { return true; }
};
