// Small weights need the top one at 256, where it has hardly any room to grow. A flat row can spare that: its top
// weight is 32, for as long as none falls among e4m3's subnormal numbers.
struct Range {
  static constexpr bool WATCHES_EDGES = ${features.have.first_key};  // if they can follow steady tiles
  static constexpr float TOP_WEIGHT = 256.f, FLAT_TOP_WEIGHT = 32.f, LEAST_NORMAL = 0x1p-6f;
  bool is_flat[PerRow::SIZE] = {};

  // Adding 2 carries out of a byte that holds 448, where the conversion stops. Adding 0x78 does so out of a normal one.
  // That second test samples 16 keys of each row. On all of them it would cost 3% of the speed.
  DEVICE bool is_left(const Weights &weights) const {
    constexpr u32 CARRIES = 0x80808080;
    u32 too_large = 0;
    UNROLL for (u32 four : weights.at) too_large |= four + 0x02020202;
    bool left = (too_large & CARRIES) != 0;
    UNROLL for (int i = 0; i < PerRow::SIZE * 4 / Weights::LANES; i++)
      left |= is_flat[Weights::row_of_word(i)] & ((weights.at[i] + 0x78787878 & CARRIES) != CARRIES);
    return left;
  }

  // What each row's weights must be divided by. This tile decides anew which rows are flat.
  DEVICE PerRow growth_of(const Scores &weights) {
    const PerRow maxima = weights.lane_maxima();
    PerRow minima = PerRow::all(infinity());
    UNROLL for (int i = 0; i < Scores::SIZE; i++)
      minima.at[Scores::row_of(i)] = fminf(minima.at[Scores::row_of(i)], weights.at[i]);
    return per_row([&](int r) {
      const float peak = fmaxf(Scores::row_max(maxima.at[r]), is_flat[r] ? FLAT_TOP_WEIGHT : TOP_WEIGHT);
      is_flat[r] = -Scores::row_max(-minima.at[r]) * FLAT_TOP_WEIGHT > 2 * LEAST_NORMAL * peak;
      return peak * (is_flat[r] ? 1 / FLAT_TOP_WEIGHT : 1 / TOP_WEIGHT);
    });
  }
};
