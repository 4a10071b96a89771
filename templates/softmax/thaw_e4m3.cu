// Small weights need the top one at 256, where it has hardly any room to grow. A flat row can spare that: its top
// weight is 32, for as long as none falls among e4m3's subnormal numbers.
bool is_flat[2] = {};
static constexpr float TOP_WEIGHT = 256.f, FLAT_TOP_WEIGHT = 32.f, LEAST_NORMAL = 0x1p-6f;

// Adding 2 carries out of a byte that holds 448, where the conversion stops. Adding 0x78 does so out of any normal one.
// That second test samples each row's first 16 keys. On all of them it would cost a twentieth of the speed.
DEVICE bool leaves_range(const Weights &weights) const {
  constexpr u32 CARRIES = 0x80808080;
  u32 too_large = 0, normal[2] = {CARRIES, CARRIES};
  UNROLL for (int i = 0; i < Weights::SIZE; i++) {
    too_large |= weights.at[i] + 0x02020202;
    if (i < 2) normal[i] &= weights.at[i] + 0x78787878;
  }
  return ((too_large & CARRIES) != 0) | (is_flat[0] & (normal[0] != CARRIES)) | (is_flat[1] & (normal[1] != CARRIES));
}

// What each row's weights must be divided by. This tile decides anew which rows are flat.
DEVICE PerRow growth_of(const Scores &scores) {
  const PerRow maxima = lane_maxima(scores);
  PerRow minima = {{infinity(), infinity()}}, growth;
  UNROLL for (int i = 0; i < Scores::SIZE; i++) minima.at[half_of(i)] = fminf(minima.at[half_of(i)], scores.at[i]);
  UNROLL for (int half = 0; half < 2; half++) {
    const float peak = fmaxf(quad_max(maxima.at[half]), is_flat[half] ? FLAT_TOP_WEIGHT : TOP_WEIGHT);
    is_flat[half] = -quad_max(-minima.at[half]) * FLAT_TOP_WEIGHT > 2 * LEAST_NORMAL * peak;
    growth.at[half] = peak * (is_flat[half] ? 1 / FLAT_TOP_WEIGHT : 1 / TOP_WEIGHT);
  }
  return growth;
}
