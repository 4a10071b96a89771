// ---- Dropout. The random bits depend on a score's coordinates alone, so every schedule and pass draws the same ----

// Philox 4x32 with ten rounds.
DEVICE Words philox(Words counter, u32 key_low, u32 key_high) {
  UNROLL for (int round = 0; round < 10; round++, key_low += 0x9e3779b9, key_high += 0xbb67ae85) {
    const u64 first = u64(counter.at[0]) * 0xd2511f53, second = u64(counter.at[2]) * 0xcd9e8d57;
    counter = {{u32(second >> 32) ^ counter.at[1] ^ key_low, u32(second), u32(first >> 32) ^ counter.at[3] ^ key_high,
                u32(first)}};
  }
  return counter;
}

DEVICE u64 load_wide(u64 address) { return global_load_word(address) | u64(global_load_word(address + 4)) << 32; }

// One draw has 16 bits for each of eight scores, those that one lane holds of a square of 16 rows by 16 keys.
// Its words are in the order of an A operand.
struct Dropout {
  u64 seed, offset;
  u32 head, threshold;

  DEVICE Dropout(const Params &params, Block rows)
      : seed(params.dropout_seed_address ? load_wide(params.dropout_seed_address) : params.dropout_seed),
        offset(params.dropout_offset + (params.dropout_offset_address ? load_wide(params.dropout_offset_address) : 0)),
        head(rows.batch * params.heads + rows.head), threshold(params.dropout_threshold) {}

  DEVICE Words draw(u32 top_row, u32 first_key, u32 lane) const {
    const Words counter = {{first_key / 4 + lane % 4, top_row / 2 + lane / 4, head, ~u32(offset)}};
    return philox(counter, u32(seed), u32((seed ^ offset) >> 32));
  }
  DEVICE bool keeps(u32 word, u32 which) const { return (word >> 16 * which & 0xffff) >= threshold; }
};
@if key.pass == "forward" then

DEVICE void drop_weights(const Params &params, Weights &weights, Block rows, int tile) {
  const Dropout dropout(params, rows);
  const int first_key = first_key_of(params, rows, tile);
  UNROLL for (int first = 0; first < Weights::SIZE; first += 4) {
    const Words bits = dropout.draw(rows.row, first_key + 4 * first, lane_index());
    UNROLL for (int j = 0; j < 4; j++)
      weights.at[first + j] &= (dropout.keeps(bits.at[j], 0) ? 0xffff : 0) |
          (dropout.keeps(bits.at[j], 1) ? 0xffff0000 : 0);
  }
}
@end
