template <int WARPS> DEVICE float cta_max(float value) {
  UNROLL for (int lanes = 1; lanes < 32; lanes *= 2) value = fmaxf(value, shuffle_xor(value, lanes));
  if (lane_index() == 0) shared_store_word(shared_base() + thread_index() / 32 * 4, float_to_bits(value));
  cta_sync();
  UNROLL for (int warp = 0; warp < WARPS; warp++)
    value = fmaxf(value, bits_to_float(shared_load_word(shared_base() + 4 * warp)));
  return value;
}
