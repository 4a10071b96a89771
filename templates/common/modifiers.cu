// ---- Score modifiers. They take over the caller's scale, and params.scale is what remains after them ----

struct Modifiers {
@if key.alibi then
  float slope = 0.f;

@end
  DEVICE void begin_block(const Params &params, Block block) {
@if key.alibi then
    slope = global_load_float(params.alibi_slopes + 4 * (block.batch * params.alibi_batch_stride + block.head));
@end
  }

  DEVICE void apply(const Params &params, Scores &scores, int row, int tile) const {
@if key.softcap then
    UNROLL for (int i = 0; i < Scores::SIZE; i++) scores.at[i] = fast_tanh(scores.at[i] * params.softcap_gain);
@end
@if key.alibi then
    const float distance = row + lane_row(0) + params.position - first_key_of(params, row, tile) - lane_column();
    UNROLL for (int i = 0; i < Scores::SIZE; i++)
      scores.at[i] = fmaf(fabsf(distance + (8 * half_of(i) - column_of(i))), -slope, scores.at[i] * params.alibi_gain);
@end
  }
};
