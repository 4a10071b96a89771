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
@local head = key.share
@  and "u32(rows.batch + params.origin_batch) * params.origin_heads + params.origin_head + rows.head"
@local down, across = key.share and " + at.params.origin_row" or "", key.share and " + at.params.origin_key" or ""

  DEVICE Draws(const Params &params, Block rows)
      : seed(params.dropout_seed_address ? load_wide(params.dropout_seed_address) : params.dropout_seed),
        offset(params.dropout_offset + (params.dropout_offset_address ? load_wide(params.dropout_offset_address) : 0)),
        head(${head or "rows.batch * params.heads + rows.head"}),
        threshold(params.dropout_threshold) {}

  DEVICE Words draw(u32 top_row, u32 first_key, u32 lane) const {
    const Words counter = {{first_key / 4 + lane % 4, top_row / 2 + lane / 4, head, ~u32(offset)}};
    return philox(counter, u32(seed), u32((seed ^ offset) >> 32));
  }
@if layout.by_rows then
  // A word for each pair of a thread's 16 keys. A draw serves two rows that lie eight apart, so their lanes trade.
  struct Row { u32 at[8]; };
  DEVICE Row of_square(u32 top_row, u32 first_key) const {
    const bool is_lower = lane_index() & 8;
    Row row;
    UNROLL for (int j = 0; j < 2; j++) {
      const Words bits = draw(top_row + lane_index() / 16 * 16, first_key, lane_index() % 8 * 4 + 2 * is_lower + j);
      UNROLL for (int half = 0; half < 2; half++) {
        const u32 upper = bits.at[2 * half], lower = bits.at[2 * half + 1];
        const u32 traded = from_lane(is_lower ? upper : lower, lane_index() ^ 8);
        row.at[4 * half + j] = is_lower ? traded : upper, row.at[4 * half + 2 + j] = is_lower ? lower : traded;
      }
    }
    return row;
  }
@else
  DEVICE Words of_square(u32 top_row, u32 first_key) const { return draw(top_row, first_key, lane_index()); }
@end
  DEVICE bool keeps(u32 word, u32 which) const { return (word >> 16 * which & 0xffff) >= threshold; }
@if key.share then

  // A share may start within a square. Each of a lane's scores in it then takes a draw of its own, and gets a bit.
  static DEVICE bool is_aligned(const Params &params) { return (params.origin_row | params.origin_key) % 16 == 0; }
  DEVICE u32 kept_one_by_one(u32 top_row, u32 first_key) const {
    u32 kept = 0;
    ROLLED for (int i = 0; i < Fragment<16>::SIZE; i++) {
      const u32 down = Layout::lane_row(Layout::row_of(i)), across = Layout::lane_column() + Layout::column_of(i);
      const u32 row = top_row + (Places::KEYS_ARE_COLUMNS ? down : across);
      const u32 key = first_key + (Places::KEYS_ARE_COLUMNS ? across : down);
      const Words bits = draw(row / 16 * 16, key / 16 * 16, row % 8 * 4 + key % 8 / 2);
      const u32 word = key & 8 ? (row & 8 ? bits.at[3] : bits.at[2]) : (row & 8 ? bits.at[1] : bits.at[0]);
      kept |= keeps(word, key % 2) << i;
    }
    return kept;
  }
@end
};

struct Dropout : Feature {
  template <class Rounded> DEVICE void on_weights(Places at, Rounded &weights) const {
    const Draws draws(at.params, at.rows);
    constexpr int WORDS = Fragment<16>::SIZE / 2;
    UNROLL for (int first = 0; first < Rounded::SIZE; first += WORDS) {
      const u32 top_row = at.rows.row${down}, first_key = at.first_key + 16 / WORDS * first${across};
@if key.share then
      if (!Draws::is_aligned(at.params)) {
        const u32 kept = draws.kept_one_by_one(top_row, first_key);
        UNROLL for (int j = 0; j < WORDS; j++)
          weights.at[first + j] &= (kept >> 2 * j & 1) * 0xffff | (kept >> (2 * j + 1) & 1) * 0xffff0000;
        continue;
      }
@end
      const auto bits = draws.of_square(top_row, first_key);
      UNROLL for (int j = 0; j < WORDS; j++)
        weights.at[first + j] &=
            (draws.keeps(bits.at[j], 0) ? 0xffff : 0) | (draws.keeps(bits.at[j], 1) ? 0xffff0000 : 0);
    }
  }

  // A lane repeats the draws of the two that held its scores in the forward pass.
  template <class... Tiles> DEVICE void zero_dropped(Places at, int step, Tiles &...tiles) const {
    const Draws draws(at.params, at.rows);
@if key.share then
    if (!Draws::is_aligned(at.params)) {
      const u32 kept = draws.kept_one_by_one(at.rows.row + 16 * step${down}, at.first_key${across});
      UNROLL for (int i = 0; i < 8; i++) ((tiles.at[8 * step + i] = kept >> i & 1 ? tiles.at[8 * step + i] : 0.f), ...);
      return;
    }
@end
    const auto draw = [&](int j) {
      return draws.draw(at.rows.row + 16 * step${down}, at.first_key${across},
                        4 * Mma::lane_column() + lane_index() / 8 + 4 * j);
    };
    const Words bits[2] = {draw(0), draw(1)};
    UNROLL for (int i = 8 * step; i < 8 * step + 8; i++) {
      const bool kept = draws.keeps(bits[i % 2].at[2 * Mma::row_of(i) + i / 4 % 2], lane_index() / 4 % 2);
      ((tiles.at[i] = kept ? tiles.at[i] : 0.f), ...);
    }
  }
};
