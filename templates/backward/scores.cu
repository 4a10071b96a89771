// ---- Scores, transposed: a warp's 16 rows are keys, and its columns are query rows. Weights and score gradients are
// then A operands for dV and dK as they stand ----
@if key.alibi or key.bias then
${include("common/biases.cu")}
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
struct Square {
  const Params &params;
  const Block rows;
  const WarpKeys keys;

  DEVICE int row(int i) const { return rows.row + lane_column() + column_of(i); }
  DEVICE int key(int i) const { return keys.first + lane_row(half_of(i)); }
  DEVICE Block query(int i) const { return nearest_query(params, rows, lane_column() + column_of(i)); }
  DEVICE int nearest_key(int i) const { return min(key(i), sequence_of(params, rows).kv_length - 1); }
};

// As in the forward pass. `slopes` gets the softcap's derivative.
template <int ROWS> DEVICE void modify(Square at, Fragment<ROWS> &scores, Fragment<ROWS> &slopes) {
  [[maybe_unused]] const Params &params = at.params;
@if key.softcap then
  UNROLL for (int i = 0; i < scores.SIZE; i++) {
    scores.at[i] = fast_tanh(scores.at[i] * params.softcap_gain);
    slopes.at[i] = fmaf(-scores.at[i], scores.at[i], 1.f);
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
template <int ROWS> DEVICE void mask(Square at, Fragment<ROWS> &scores, bool partly_masked) {
  const Params &params = at.params;
  if (params.scale < 0)
    UNROLL for (int i = 0; i < scores.SIZE; i++) scores.at[i] = -scores.at[i];
  UNROLL for (int i = 0; i < scores.SIZE; i++) {
    const RowRange seen_by = at.keys.seen_by[half_of(i)];
    if (column_of(i) < seen_by.first - at.row(0) || column_of(i) >= seen_by.end - at.row(0)) scores.at[i] = -infinity();
  }
@for _, name in ipairs(layout.masks) do
  if (partly_masked)
    UNROLL for (int i = 0; i < scores.SIZE; i++)
      if (${name}(params).hides(${name}(params).row_of(at.query(i)), at.nearest_key(i))) scores.at[i] = -infinity();
@end
}

using Scores = Fragment<BLOCK_M>;
using Operands = Pairs<BLOCK_M>;

// A block's statistics in shared memory.
struct Statistics {
  u32 address;

  // Calls use(i, value) for each of a lane's scores from 16 x step on.
  template <class Use> DEVICE void each(Statistic which, int step, Use use) const {
    const Words words = shared_load(address + statistic_offset(which, 16 * step) + lane_index() % 4 * 16);
    UNROLL for (int j = 0; j < 8; j++) use(8 * step + j, bits_to_float(words.at[j / 4 * 2 + j % 2]));
  }

  DEVICE bool has_tops() const {
    const Words tops = shared_load(address + statistic_offset(TOP, 0) + lane_index() % (BLOCK_M / 4) * 16);
    return warp_any(tops.at[0] | tops.at[1] | tops.at[2] | tops.at[3]);
  }
};

// Turns scores into weights.
DEVICE void recompute_weights(Square at, Statistics statistics, bool partly_masked, Scores &scores, Scores &slopes) {
  const Params &params = at.params;
  modify(at, scores, slopes);
  if (params.scale < 0 || partly_masked || !is_within_range(params, at.rows, at.keys.first, 16))
    mask(at, scores, partly_masked);
  if (statistics.has_tops())
    UNROLL for (int step = 0; step < BLOCK_M / 16; step++)
      statistics.each(TOP, step, [&](int i, float top) {
        // Should these huge scores differ in a last bit from those that gave the top, their weights still stay finite.
        if (top != 0.f) scores.at[i] = min_keeping_nan(scores.at[i] - top, 0.f);
      });
  UNROLL for (int step = 0; step < BLOCK_M / 16; step++)
    statistics.each(SHIFT, step, [&](int i, float shift) {
      scores.at[i] = fast_exp2(fmaf(scores.at[i], params.scale_log2, -shift));
    });
}

// From the weights and dP to the operands of dV and dK. dV's dropout gain, and dK's and dQ's scale, are left for later.
DEVICE void differentiate(Square at, Statistics statistics, Scores &weights, Scores &gradients, const Scores &slopes,
                          bool owns_bias, Operands &rounded_weights, Operands &rounded_gradients) {
  [[maybe_unused]] const Params &params = at.params;
@if key.dropout then
  const Dropout dropout(params, at.rows);
@end
  UNROLL for (int step = 0; step < BLOCK_M / 16; step++) {
@if key.dropout then
    // The draws of the two lanes that hold these scores in the forward pass.
    const u32 lane = 4 * lane_column() + lane_index() / 8, top_row = at.rows.row + 16 * step;
    const Words bits[2] = {dropout.draw(top_row, at.keys.first, lane), dropout.draw(top_row, at.keys.first, lane + 4)};
@end
    statistics.each(DELTA, step, [&](int i, float delta) {
@if key.dropout then
      const bool kept = dropout.keeps(bits[i % 2].at[2 * half_of(i) + i / 4 % 2], lane_index() / 4 % 2);
      gradients.at[i] = weights.at[i] * fmaf(kept ? gradients.at[i] : 0.f, params.dropout_gain, -delta);
      if (!kept) weights.at[i] = 0.f;
@else
      gradients.at[i] = weights.at[i] * (gradients.at[i] - delta);
@end
@if key.bias_gradient then
      if (owns_bias && gradients.at[i] != 0.f)
        global_add_float(row_of_scores(params.d_bias, at.query(i)) + 4ull * at.nearest_key(i), gradients.at[i]);
@end
@if key.softcap then
      gradients.at[i] *= slopes.at[i];
@end
    });
    UNROLL for (int j = 4 * step; j < 4 * step + 4; j++) {
      rounded_weights.at[j] = pack_pair<FORMAT>(weights.at[2 * j], weights.at[2 * j + 1]);
      rounded_gradients.at[j] = pack_pair<FORMAT>(gradients.at[2 * j], gradients.at[2 * j + 1]);
    }
  }
}

// dQ needs dS the other way round, so it goes through shared memory, in chunks of BLOCK_N keys by 64 rows.
constexpr u32 GRADIENT_CHUNK_BYTES = BLOCK_N * 128;

DEVICE void share_gradients(u32 buffer, int key, const Operands &gradients) {
  UNROLL for (int row = 0; row < BLOCK_M; row += 16) {
    const u32 *pairs = gradients.at + row / 4;
    stage_pairs(buffer + row / 64 * GRADIENT_CHUNK_BYTES + key * 128, row, {{pairs[0], pairs[1], pairs[2], pairs[3]}});
  }
}
