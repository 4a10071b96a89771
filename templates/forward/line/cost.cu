// ---- Cost: the time that a sequence's blocks will take, in units of one row's products with one key ----

constexpr float STARTING_KEYS = 128;  // that could have been computed while a block starts and ends
// A key takes as long to come from memory as this many rows take to use it.
constexpr float ROWS_FOR_A_LOAD = 215.f * ${layout.key_bytes} / (2 * (HEAD_DIM + VALUE_DIM));

struct Cost {
  u32 blocks = 0, rows = 0;             // of one head, and of its first block
  float first_keys = 0, last_keys = 0;  // that its first and last blocks see

  static DEVICE float keys_seen(const Params &params, Block sequence, int row) {
    const Sequence lengths = sequence_of(params, sequence);
    const int last_row = min(row + BLOCK_M, row_count(params, sequence)) - 1;
    return max(key_limit(params, lengths, last_row) - key_start(params, lengths, row), 0);
  }

  static DEVICE Cost of(const Params &params, Block sequence) {
    const u32 blocks = blocks_in(params, sequence_of(params, sequence).q_length);
    if (blocks == 0) return {};
    return {blocks, (u32)min(row_count(params, sequence), BLOCK_M), keys_seen(params, sequence, 0),
            keys_seen(params, sequence, (blocks - 1) * BLOCK_M)};
  }

  DEVICE float mean_keys() const { return (first_keys + last_keys) / 2; }
  DEVICE float of_block() const {
    const float computed_rows = min((rows + 63) / 64 * 64, (u32)BLOCK_M);
    return (mean_keys() + STARTING_KEYS) * fmaxf(ROWS_FOR_A_LOAD * fast_reciprocal(max(blocks, 1u)), computed_rows);
  }
  DEVICE float total(const Params &params) const { return of_block() * blocks * Work::heads(params); }

  // The most that leave few CTAs without a block.
  DEVICE u32 lanes(const Params &params) const {
    const u32 abreast = blocks > 1 ? blocks : Work::heads(params);
    u32 lanes = MOST_LANES;
    UNROLL for (u32 tried = MOST_LANES; tried > 1; tried /= 2)
      if (lanes == tried && 8 * (-abreast % tried) > abreast) lanes /= 2;
    return lanes;
  }

  // The cut that lies `share` of the way through the sequence. Keys grow evenly from a head's first unit to its last.
  DEVICE Cut cut(const Params &params, u32 sequence, u32 lanes, float share) const {
    const u32 units = (blocks + lanes - 1) / lanes;
    const u32 heads = blocks > 1 ? Work::heads(params) : (Work::heads(params) + lanes - 1) / lanes;  // or their groups
    const u32 head = min(u32(share * heads), heads - 1);
    const float growth = units > 1 ? (last_keys - first_keys) / (units - 1) : 0.f;
    const float first = (units > 1 ? first_keys : mean_keys()) + STARTING_KEYS;
    const auto before = [&](float unit) { return unit * (first + growth * (unit - 1) / 2); };
    const float place = (share * heads - head) * before(units);
    u32 unit = 0;
    ROLLED for (u32 count = units, half; (half = count / 2) > 0; count -= half)
      if (before(unit + half) <= place) unit += half;

    // A short piece would cost more to start and to merge than it levels.
    const float keys = first + growth * unit - STARTING_KEYS, ahead = place - before(unit) - STARTING_KEYS;
    const float shortest = 64 + 2 * rows;
    unit += head * units;
    if (ahead < shortest || keys - ahead < shortest) return {sequence, unit + (2 * ahead > keys)};
    return {sequence, unit, min(max(u32(ahead / keys * WHOLE_UNIT), 1u), WHOLE_UNIT - 1)};
  }
};
