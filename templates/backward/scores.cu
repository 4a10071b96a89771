// ---- Scores, transposed: a warp's 16 rows are keys, and its columns are query rows. Weights and score gradients are
// then A operands for dV and dK as they stand ----
@if key.alibi or key.bias then
${include("features/biases.cu")}
@end

// A warp's 16 keys, and the rows that see this lane's two.
struct WarpKeys {
  int first;
  RowRange seen_by[2];

  DEVICE void take(const Params &params, Block sequence, int first_key) {
    first = first_key;
    UNROLL for (int half = 0; half < 2; half++)
      seen_by[half] = rows_seeing(params, sequence, first + lane_row(half), first + lane_row(half));
  }
};

// Where a fragment of scores lies. Rows and keys past the end stand for the last one, where something is read for them.
struct Places {
  const Params &params;
  const Block rows;
  const WarpKeys keys;

  DEVICE int row(int i) const { return rows.row + lane_column() + column_of(i); }
  DEVICE int key(int i) const { return keys.first + lane_row(half_of(i)); }
  DEVICE Block query(int i) const { return nearest_query(params, rows, lane_column() + column_of(i)); }
  DEVICE int nearest_key(int i) const { return min(key(i), sequence_of(params, rows).kv_length - 1); }
};

// As in the forward pass. `derivatives` gets the softcap's derivative.
template <int ROWS> DEVICE void modify(Places at, Fragment<ROWS> &scores, Fragment<ROWS> &derivatives) {
  [[maybe_unused]] const Params &params = at.params;
@if key.softcap then
  UNROLL for (int i = 0; i < scores.SIZE; i++) {
    scores.at[i] = fast_tanh(scores.at[i] * params.softcap_gain);
    derivatives.at[i] = fmaf(-scores.at[i], scores.at[i], 1.f);
  }
@end
@if key.alibi then
  const float slope = slope_of(params, at.rows);
  const float distance = at.row(0) + sequence_of(params, at.rows).position - at.key(0);
  UNROLL for (int i = 0; i < scores.SIZE; i++)
    scores.at[i] = fmaf(fabsf(distance + (column_of(i) - 8 * half_of(i))), -slope, scores.at[i] * params.bias_gain);
@end
@if key.bias then
  UNROLL for (int i = 0; i < scores.SIZE; i++) {
    const float bias = load_bias(row_of_scores(params.bias, at.query(i)), at.nearest_key(i));
    scores.at[i] = fmaf(scores.at[i], ${key.alibi and "1.f" or "params.bias_gain"}, bias);
  }
@end
}

// After this the scale counts as positive.
template <int ROWS> DEVICE void mask(Places at, Fragment<ROWS> &scores, bool partly_masked) {
  const Params &params = at.params;
  if (params.scale < 0)
    UNROLL for (int i = 0; i < scores.SIZE; i++) scores.at[i] = -scores.at[i];
@if key.causal or key.window or key.chunk then
  UNROLL for (int i = 0; i < scores.SIZE; i++) {
    const RowRange seen_by = at.keys.seen_by[half_of(i)];
    if (column_of(i) < seen_by.first - at.row(0) || column_of(i) >= seen_by.end - at.row(0)) scores.at[i] = -infinity();
  }
@else
  UNROLL for (int i = 0; i < scores.SIZE; i++)
    if (at.key(i) >= sequence_of(params, at.rows).kv_length) scores.at[i] = -infinity();
@end
@for _, name in ipairs(layout.masks) do
  if (partly_masked)
    UNROLL for (int i = 0; i < scores.SIZE; i++)
      if (${name}(params).hides(${name}(params).row_of(at.query(i)), at.nearest_key(i))) scores.at[i] = -infinity();
@end
}

constexpr int WARP_ROWS = BLOCK_M / ${layout.slices};  // of a block, whose scores one warp computes
using Scores = Fragment<WARP_ROWS>;
using Operands = Pairs<WARP_ROWS>;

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
  UNROLL for (int j = 0; j < 8; j++) use(8 * step + j, bits_to_float(words.at[j / 4 * 2 + j % 2]));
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

DEVICE void recompute_weights(Places at, const Normalizer &normalizer, bool partly_masked, Scores &scores,
                              Scores &derivatives) {
  const Params &params = at.params;
  modify(at, scores, derivatives);
  if (params.scale < 0 || partly_masked || !is_within_range(params, at.rows, at.keys.first, 16))
    mask(at, scores, partly_masked);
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
}

@if key.dropout then
// Which weights of 16 rows were kept: the draws of the two lanes that held these scores in the forward pass.
struct Kept {
  const Dropout dropout;
  Words bits[2];

  DEVICE Kept(Places at, int step) : dropout(at.params, at.rows) {
    UNROLL for (int j = 0; j < 2; j++)
      bits[j] = dropout.draw(at.rows.row + 16 * step, at.keys.first, 4 * lane_column() + lane_index() / 8 + 4 * j);
  }
  DEVICE bool operator()(int i) const {
    return dropout.keeps(bits[i % 2].at[2 * half_of(i) + i / 4 % 2], lane_index() / 4 % 2);
  }
};

@end
DEVICE void round_rows(int step, const Scores &values, Operands &rounded) {
  UNROLL for (int j = 4 * step; j < 4 * step + 4; j++)
    rounded.at[j] = pack_pair<FORMAT>(values.at[2 * j], values.at[2 * j + 1]);
}
@if schedule.family == "hopper" then

DEVICE Operands rounded(const Scores &values) {
  Operands pairs;
  UNROLL for (int step = 0; step < WARP_ROWS / 16; step++) round_rows(step, values, pairs);
  return pairs;
}

DEVICE Operands rounded_if_kept(Places at, Scores weights) {
@  if key.dropout then
  UNROLL for (int step = 0; step < WARP_ROWS / 16; step++) {
    const Kept kept(at, step);
    UNROLL for (int i = 8 * step; i < 8 * step + 8; i++) weights.at[i] = kept(i) ? weights.at[i] : 0.f;
  }
@  end
  return rounded(weights);
}

DEVICE Scores widened(const Operands &pairs) {
  Scores values;
  UNROLL for (int i = 0; i < Scores::SIZE; i++) values.at[i] = unpack_pair<FORMAT>(pairs.at[i / 2], i % 2);
  return values;
}
@end

// dK is kept at the gain of the block that adds to it next.
template <int COLUMNS> DEVICE void change_gain(Fragment<COLUMNS> &d_k, float from, float to) {
  if (${layout.has_gains and "warp_any(from != to)" or "false"})
    UNROLL for (float &value : d_k.at) value *= to * fast_reciprocal(from);
}

// From the weights and dP to the operands of dV and dK. dV's dropout gain, and dK's and dQ's scale, are left for later.
template <class Deltas>
DEVICE void differentiate(Places at, const Deltas &deltas, float gain, Scores &weights, Scores &gradients,
                          const Scores &derivatives, Operands &rounded_weights, Operands &rounded_gradients) {
  [[maybe_unused]] const Params &params = at.params;
  UNROLL for (int step = 0; step < WARP_ROWS / 16; step++) {
@if key.dropout then
    const Kept kept(at, step);
@end
    each_score(deltas, step, [&](int i, float delta) {
@if key.dropout then
      gradients.at[i] = weights.at[i] * fmaf(kept(i) ? gradients.at[i] : 0.f, params.dropout_gain * gain, -delta);
      if (!kept(i)) weights.at[i] = 0.f;
@else
      gradients.at[i] = weights.at[i] * fmaf(gradients.at[i], gain, -delta);
@end
@if key.bias_gradient then
      if (gradients.at[i] != 0.f)
        global_add_float(row_of_scores(params.d_bias, at.query(i)) + 4ull * at.nearest_key(i),
                         gradients.at[i] * (1 / gain));
@end
@if key.softcap then
      gradients.at[i] *= derivatives.at[i];
@end
    });
    round_rows(step, weights, rounded_weights), round_rows(step, gradients, rounded_gradients);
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
