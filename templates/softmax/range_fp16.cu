struct Range {
  static constexpr bool WATCHES_EDGES = false;

  // A sum of products is the cheapest test for an infinity: one instruction covers four weights.
  static DEVICE bool is_left(const Weights &weights) {
    u32 sums[2] = {0, 0};
    UNROLL for (int i = 0; i < Weights::SIZE; i += 2)
      sums[i / 2 % 2] = fma_fp16_pairs(weights.at[i], weights.at[i + 1], sums[i / 2 % 2]);
    constexpr u32 FP16_ONES = 0x3c003c00, EXPONENTS = 0x7c007c00, EXPONENT_STEPS = 0x04000400, CARRIES = 0x80008000;
    return ((fma_fp16_pairs(sums[0], FP16_ONES, sums[1]) & EXPONENTS) + EXPONENT_STEPS) & CARRIES;
  }

  // What each row's weights must be divided by. Near the end of float32 its reciprocal would be flushed to 0, so it
  // counts as infinite, and the block is done again.
  static DEVICE PerRow growth_of(const Scores &weights) {
    const PerRow maxima = weights.lane_maxima();
    return per_row([&](int r) {
      const float growth = fmaxf(Scores::row_max(maxima.at[r]), 1.f);
      return growth < 0x1p120f ? growth : infinity();
    });
  }
};
