// ---- Score modifiers. They take over the caller's scale, and params.scale is what remains after them ----
@if key.alibi or key.bias then
${include("features/biases.cu")}
@end
@if key.bias then

DEVICE void add_bias(const Params &params, Scores &scores, Block rows, int first_key, float gain) {
  const int keys = sequence_of(params, rows).kv_length - first_key;
  u64 row[2];
  UNROLL for (int half = 0; half < 2; half++)
    row[half] = row_of_scores(params.bias, nearest_query(params, rows, lane_row(half))) + u64(first_key) * BIAS_BYTES;
  if (keys >= BLOCK_N && !warp_any((row[0] | row[1]) % 4)) {
    UNROLL for (int i = 0; i < Scores::SIZE; i += 2) {
      const u64 at = row[half_of(i)] + (lane_column() + column_of(i)) * BIAS_BYTES;
@  if key.float_bias then
      const float pair[2] = {load_float(at, 0), load_float(at, 1)};
@  else
      const u32 word = global_load_word(at);
      const float pair[2] = {from_half(word), from_half(word >> 16)};
@  end
      UNROLL for (int j = 0; j < 2; j++) scores.at[i + j] = fmaf(scores.at[i + j], gain, pair[j]);
    }
  } else {
    UNROLL for (int i = 0; i < Scores::SIZE; i++) {
      const u32 key = min(lane_column() + column_of(i), keys - 1);
      scores.at[i] = fmaf(scores.at[i], gain, load_bias(row[half_of(i)], key));
    }
  }
}
@end

@local one_slope = key.alibi and not layout.packs_heads
struct Modifiers {
@if one_slope then
  float slope = 0.f;

@end
  DEVICE void begin_block(const Params &params, Block block) {
@if one_slope then
    slope = slope_of(params, block);
@end
  }

  DEVICE void apply(const Params &params, Scores &scores, Block rows, int tile) const {
@if key.softcap then
    UNROLL for (int i = 0; i < Scores::SIZE; i++) scores.at[i] = fast_tanh(scores.at[i] * params.softcap_gain);
@end
@if one_slope then
    const int position = rows.row + lane_row(0) + sequence_of(params, rows).position;
    const float distance = position - first_key_of(params, rows, tile) - lane_column();
    UNROLL for (int i = 0; i < Scores::SIZE; i++)
      scores.at[i] = fmaf(fabsf(distance + (8 * half_of(i) - column_of(i))), -slope, scores.at[i] * params.bias_gain);
@elseif key.alibi then
    PerRow slope, distance;
    UNROLL for (int half = 0; half < 2; half++) {
      const Block query = query_at(params, rows, lane_row(half));
      slope.at[half] = slope_of(params, query);
      distance.at[half] =
          query.row + sequence_of(params, rows).position - first_key_of(params, rows, tile) - lane_column();
    }
    UNROLL for (int i = 0; i < Scores::SIZE; i++)
      scores.at[i] =
          fmaf(fabsf(distance.at[half_of(i)] - column_of(i)), -slope.at[half_of(i)], scores.at[i] * params.bias_gain);
@end
@if key.bias then
    add_bias(params, scores, rows, first_key_of(params, rows, tile), ${key.alibi and "1.f" or "params.bias_gain"});
@end
  }
};
