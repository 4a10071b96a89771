// ---- Dropout. The random bits depend on a score's coordinates alone, so every schedule and pass draws the same ----

// Philox 4x32 with ten rounds.
DEVICE Words philox(Words counter, u32 key_low, u32 key_high) {
  UNROLL for (int round = 0; round < 10; round++, key_low += 0x9e3779b9, key_high += 0xbb67ae85) {
    const u64 first = u64(counter.at[0]) * 0xd2511f53, second = u64(counter.at[2]) * 0xcd9e8d57;
    counter = {{u32(second >> 32) ^ counter.at[1] ^ key_low, u32(second), u32(first >> 32) ^ counter.at[3] ^ key_high, u32(first)}};
  }
  return counter;
}

DEVICE u64 load_wide(u64 address) { return global_load_word(address) | u64(global_load_word(address + 4)) << 32; }

// Clears the halves of `weights` that are dropped. One draw serves a lane's eight scores in a square of 16 by 16.
DEVICE void drop_weights(const Params &params, Weights &weights, Block rows, int tile) {
  const u64 seed = params.dropout_seed_address ? load_wide(params.dropout_seed_address) : params.dropout_seed;
  const u64 offset = params.dropout_offset + (params.dropout_offset_address ? load_wide(params.dropout_offset_address) : 0);
  const u32 threshold = params.dropout_threshold;
  Words counter = {{(u32)first_key_of(params, rows, tile) / 4 + lane_index() % 4, (u32)rows.row / 2 + lane_index() / 4,
                    u32(rows.batch * params.heads + rows.head), ~u32(offset)}};
  UNROLL for (int first = 0; first < Weights::SIZE; first += 4, counter.at[0] += 4) {
    const Words bits = philox(counter, u32(seed), u32((seed ^ offset) >> 32));
    UNROLL for (int j = 0; j < 4; j++)
      weights.at[first + j] &= (bits.at[j] % 0x10000 >= threshold ? 0xffff : 0) | (bits.at[j] >> 16 >= threshold ? 0xffff0000 : 0);
  }
}
