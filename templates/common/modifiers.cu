// ---- Score modifiers. They take over the caller's scale, and params.scale is what remains after them ----

struct Modifiers {
@if key.alibi then
  float slope = 0.f;

@end
  DEVICE void begin_block(const Params &params, Block block) {
@if key.alibi then
    const i64 index = block.batch * params.alibi_batch_stride + block.head;
    slope = bits_to_float(global_load_word(params.alibi_slopes + 4 * index));
@end
  }

  DEVICE void apply(const Params &params, Scores &scores, Block rows, int tile) const {
@if key.softcap then
    UNROLL for (int i = 0; i < Scores::SIZE; i++) scores.at[i] = fast_tanh(scores.at[i] * params.softcap_gain);
@end
@if key.alibi then
    const int position = rows.row + lane_row(0) + sequence_of(params, rows).position;
    const float distance = position - first_key_of(params, rows, tile) - lane_column();
    UNROLL for (int i = 0; i < Scores::SIZE; i++)
      scores.at[i] = fmaf(fabsf(distance + (8 * half_of(i) - column_of(i))), -slope, scores.at[i] * params.alibi_gain);
@end
  }
};
