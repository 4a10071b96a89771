// ---- Residual: a signed byte for each element of the output, with the first 8 bits that its rounding dropped ----
//
// Where a row's weight lies almost wholly on one key, dP and rowsum(dO x O) nearly cancel, and O alone is too coarse.

constexpr int RESIDUAL_SHIFT = FORMAT == BF16 ? 8 : 5;  // from a float's last bit to a residual's

// In the second byte.
DEVICE u32 residual_of(float exact, float rounded) {
  constexpr int END = 128 << RESIDUAL_SHIFT;
  const int steps = min(int(float_to_bits(exact) - float_to_bits(rounded) + (1 << RESIDUAL_SHIFT) / 2), END - 1);
  return u32(FORMAT == BF16 ? steps : max(steps, -END)) << (8 - RESIDUAL_SHIFT);  // fp16 has subnormals
}

DEVICE u32 residuals_of(const Four &exact) {
  u32 halves[2];
  UNROLL for (int i = 0; i < 2; i++) {
    const u32 pair = pack_pair<FORMAT>(exact.at[2 * i], exact.at[2 * i + 1]);
    halves[i] = pick_bytes(residual_of(exact.at[2 * i], unpack_pair<FORMAT>(pair, false)),
                           residual_of(exact.at[2 * i + 1], unpack_pair<FORMAT>(pair, true)), 0x51);
  }
  return pick_bytes(halves[0], halves[1], 0x5410);
}

DEVICE float with_residual(float rounded, u32 residuals, int byte) {
  const int steps = int(residuals << (24 - 8 * byte)) >> 24;
  return bits_to_float(float_to_bits(rounded) + steps * (1 << RESIDUAL_SHIFT));
}

// They are dense, in the shape of the output.
DEVICE u64 residual_address(const Params &params, Place place, int down) {
  const u64 token = u64(place.batch) * params.q_length + (place.row + down);
  return params.out_residual + (token * params.heads + place.head) * VALUE_DIM;
}
