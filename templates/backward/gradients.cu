// ---- Gradients: from a visit's scores and dP to the operands of dV and dK ----

constexpr int WARP_ROWS = BLOCK_M / ${layout.score_slices};  // of a block, whose scores one warp computes
using Scores = Fragment<WARP_ROWS>;
using Operands = Scores::Rounded;

// One statistic of a warp's rows, in shared memory. A step is 16 rows, of which a lane has four.
struct StoredValues {
  u32 address;

  DEVICE Words of(int step) const { return shared_load(address + 64 * step + lane_index() % 4 * 16); }
};

// The same in registers, where they serve twice or can be fetched early.
struct LoadedValues {
  Words at[WARP_ROWS / 16];

  DEVICE LoadedValues(StoredValues stored) { UNROLL for (int i = 0; i < WARP_ROWS / 16; i++) at[i] = stored.of(i); }
  DEVICE Words of(int step) const { return at[step]; }
};

// Calls use(i, value) for each of a lane's scores in a step.
template <class Values, class Use> DEVICE void each_score(const Values &values, int step, Use use) {
  const Words words = values.of(step);
  UNROLL for (int j = 0; j < 8; j++) use(8 * step + j, bits_to_float(words.at[Scores::rank_in_row(j)]));
}

struct Statistics {
  u32 address;

  DEVICE StoredValues operator[](Statistic which) const { return {address + statistic_offset(which, 0)}; }

  DEVICE float gain() const {
    return ${layout.has_gains and "bits_to_float(shared_load_word(address + GAIN))" or "1.f"};
  }

  DEVICE bool has_tops() const {
    u32 bits = 0;
    UNROLL for (int row = 0; row < WARP_ROWS; row += 32)
      bits |= shared_load_word(address + statistic_offset(TOP, 0) + 4 * ((row + lane_index()) % WARP_ROWS));
    return warp_any(bits);
  }
};

// What turns a warp's scores into weights. It can be had before they are.
struct Normalizer {
  const StoredValues tops;
  const bool has_tops;
  const LoadedValues shifts;

  DEVICE Normalizer(Statistics statistics)
      : tops(statistics[TOP]), has_tops(statistics.has_tops()), shifts(statistics[SHIFT]) {}
};

// Turns scores into weights, and returns the modifiers' derivatives.
DEVICE Scores recompute_weights(Places at, Features &features, const Normalizer &normalizer, Scores &scores) {
  const Params &params = at.params;
  const Scores derivatives = features.modify(at, scores);
  if (params.scale < 0 || at.is_partly_masked() || !is_within_range(params, at.rows, at.first_key, 16))
    make_scale_positive(params, scores), mask(at, scores);
  if (normalizer.has_tops)
    UNROLL for (int step = 0; step < WARP_ROWS / 16; step++)
      each_score(normalizer.tops, step, [&](int i, float top) {
        // Should these huge scores differ in a last bit from those that gave the top, their weights still stay finite.
        if (top != 0.f) scores.at[i] = min_keeping_nan(scores.at[i] - top, 0.f);
      });
  UNROLL for (int step = 0; step < WARP_ROWS / 16; step++)
    each_score(normalizer.shifts, step, [&](int i, float shift) {
      scores.at[i] = fast_exp2(fmaf(scores.at[i], params.scale_log2, -shift));
    });
  return derivatives;
}

// dK is kept at the gain of the block that adds to it next.
DEVICE bool changes_gain(float from, float to) { return ${layout.has_gains and "warp_any(from != to)" or "false"}; }

template <int COLUMNS> DEVICE void change_gain(Fragment<COLUMNS> &d_k, float from, float to) {
  if (changes_gain(from, to))
    UNROLL for (float &value : d_k.at) value *= to * fast_reciprocal(from);
}

// From the weights and dP. dV's weight gain, and dK's and dQ's scale, are left for later.
template <class Deltas>
DEVICE void differentiate(Places at, Features &features, const Deltas &deltas, float gain, const Scores &weights,
                          Scores &gradients, const Scores &derivatives, Operands &for_d_v, Operands &for_d_k) {
  Scores kept = weights;
  UNROLL for (int step = 0; step < WARP_ROWS / 16; step++) {
    features.zero_dropped(at, step, gradients, kept);
    each_score(deltas, step, [&](int i, float delta) {
      gradients.at[i] = weights.at[i] * fmaf(gradients.at[i], weight_gain(at.params) * gain, -delta);
    });
    features.on_gradients(at, step, gradients, gain);
    UNROLL for (int i = 8 * step; i < 8 * step + 8; i++) gradients.at[i] *= derivatives.at[i];
    kept.round(for_d_v, 4 * step, 4 * step + 4), gradients.round(for_d_k, 4 * step, 4 * step + 4);
  }
}

// For other warps, such as dS for dQ. In shared memory they lie in chunks of BLOCK_N keys by 64 rows.
constexpr u32 SHARED_CHUNK_BYTES = BLOCK_N * 128;

DEVICE void share_operands(u32 buffer, int key, u32 first_row, const Operands &operands) {
  UNROLL for (int down = 0; down < WARP_ROWS; down += 16) {
    const u32 *pairs = operands.at + down / 4, row = first_row + down;
    stage_pairs(buffer + row / 64 * SHARED_CHUNK_BYTES + key * 128, row, {{pairs[0], pairs[1], pairs[2], pairs[3]}});
  }
}
