// The random bits depend on a score's coordinates alone, so every schedule and pass draws the same. This is Philox 4x32
// with ten rounds.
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
struct Draws {
  u64 seed, offset;
  u32 head, threshold;

  DEVICE Draws(const Params &params, Block rows)
      : seed(params.dropout_seed_address ? load_wide(params.dropout_seed_address) : params.dropout_seed),
        offset(params.dropout_offset + (params.dropout_offset_address ? load_wide(params.dropout_offset_address) : 0)),
        head(rows.batch * params.heads + rows.head), threshold(params.dropout_threshold) {}

  DEVICE Words draw(u32 top_row, u32 first_key, u32 lane) const {
    const Words counter = {{first_key / 4 + lane % 4, top_row / 2 + lane / 4, head, ~u32(offset)}};
    return philox(counter, u32(seed), u32((seed ^ offset) >> 32));
  }
  DEVICE bool keeps(u32 word, u32 which) const { return (word >> 16 * which & 0xffff) >= threshold; }
};

struct Dropout : Feature {
  template <class Rounded> DEVICE void on_weights(Places at, Rounded &weights) const {
    const Draws draws(at.params, at.rows);
    UNROLL for (int first = 0; first < Rounded::SIZE; first += 4) {
      const Words bits = draws.draw(at.rows.row, at.first_key + 4 * first, lane_index());
      UNROLL for (int j = 0; j < 4; j++)
        weights.at[first + j] &=
            (draws.keeps(bits.at[j], 0) ? 0xffff : 0) | (draws.keeps(bits.at[j], 1) ? 0xffff0000 : 0);
    }
  }

  // A lane repeats the draws of the two that held its scores in the forward pass.
  template <class... Tiles> DEVICE void zero_dropped(Places at, int step, Tiles &...tiles) const {
    const Draws draws(at.params, at.rows);
    const auto draw = [&](int j) {
      return draws.draw(at.rows.row + 16 * step, at.first_key, 4 * Mma::lane_column() + lane_index() / 8 + 4 * j);
    };
    const Words bits[2] = {draw(0), draw(1)};
    UNROLL for (int i = 8 * step; i < 8 * step + 8; i++) {
      const bool kept = draws.keeps(bits[i % 2].at[2 * Mma::row_of(i) + i / 4 % 2], lane_index() / 4 % 2);
      ((tiles.at[i] = kept ? tiles.at[i] : 0.f), ...);
    }
  }
};
