// ---- Descales: q's and K's go into the scores, and V's into the output ----

struct Descales {
  PerRow scores = {};  // ${key.block_descales and "q's" or "q's times K's"}
  float values = 0.f;
@if key.quantize and key.softcap then
  PerRow offsets = {};  // what centering the keys took out of the scores
@end
@if key.block_descales then
  // Each lane holds those of one of 32 blocks, so that few tiles wait for memory.
  float keys = 0.f, held_keys = 0.f, held_values = 0.f;
  int first_held = 0;
@end

  static DEVICE float of_keys(const Params &params, const Tensor &descales, Block rows, int key) {
    const int head = kv_head_of(params, rows.head);
    return load_descale(descales, rows.batch, head, ${key.ragged and "rows.kv_start" or 0}, key);
  }

  DEVICE void begin_block(const Params &params, Block rows) {
@if key.block_descales then
    scores = {{1.f, 1.f}}, first_held = -1;
@else
    scores.at[0] = scores.at[1] = of_keys(params, params.k_descale, rows, 0);
    values = of_keys(params, params.v_descale, rows, 0);
@end
@if key.quantize and key.softcap then
    offsets = {{score_offset(params, rows, 0), score_offset(params, rows, 1)}};
@end
@if key.e4m3 and not layout.packs_heads then
    const Block query = nearest_query(params, rows, 0);  // a warp's rows share their descale
    scores.at[1] = scores.at[0] *=
        load_descale(params.q_descale, query.batch, query.head, ${key.ragged and "query.q_start" or 0}, query.row);
@elseif key.e4m3 then
    UNROLL for (int half = 0; half < 2; half++) {
      const Block query = nearest_query(params, rows, lane_row(half));
      scores.at[half] *=
          load_descale(params.q_descale, query.batch, query.head, ${key.ragged and "query.q_start" or 0}, query.row);
    }
@end
  }
@if key.block_descales then

  DEVICE void begin_tile(const Params &params, Block rows, int tile) {
    const u32 block = (u32)first_key_of(params, rows, tile) / DESCALE_ROWS;
    if (first_held != block / 32 * 32) {
      first_held = block / 32 * 32;
      const int key = min(int((first_held + lane_index()) * DESCALE_ROWS), sequence_of(params, rows).kv_length - 1);
      held_keys = of_keys(params, params.k_descale, rows, key);
      held_values = of_keys(params, params.v_descale, rows, key);
    }
    const int to_holder = lane_index() ^ block % 32;
    keys = shuffle_xor(held_keys, to_holder), values = shuffle_xor(held_values, to_holder);
  }
@end

  template <bool STEADY> DEVICE void apply(Scores &tile, Softmax &softmax) const {
    const PerRow gain = ${key.block_descales and "{{scores.at[0] * keys, scores.at[1] * keys}}" or "scores"};
@if layout.folds_descales then
    if (STEADY) softmax.gain = gain;
    else scale_rows(tile, gain);
@elseif key.quantize and key.softcap then
    UNROLL for (int i = 0; i < Scores::SIZE; i++)
      tile.at[i] = fmaf(tile.at[i], gain.at[half_of(i)], offsets.at[half_of(i)]);
@else
    scale_rows(tile, gain);
@end
  }

  // The output is kept in the units of the tile of V that comes next.
  DEVICE void end_tile(Softmax &softmax, Output &output) const {
@if key.block_descales then
    if (warp_any(softmax.unit != values && softmax.unit != 0.f)) {
      const float ratio = softmax.unit / values;
      UNROLL for (int i = 0; i < BLOCK_COLUMNS / 2; i++) output.at[i] *= ratio;
@  if key.e4m3 then
      UNROLL for (float &factor : softmax.banked.at) factor *= ratio;
@  end
    }
@end
    softmax.unit = values;
  }
};
