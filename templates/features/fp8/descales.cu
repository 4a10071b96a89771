@local by_block = key.block_descales
@local folds = schedule.max == "frozen" and not features.have.modifier and (schedule.tensor_share or 0) == 0
// q's and K's go into the scores, and V's into the output.
struct Descales : Feature {
  static constexpr bool FOLDS = ${folds};  // steady tiles take them in the softmax's own multiplication
  PerRow of_rows = {};  // ${by_block and "q's" or "q's times K's"}
  float values = 0.f;
@if by_block then
  // Each lane holds those of one of 32 blocks, so that few tiles wait for memory.
  float keys = 0.f, held_keys = 0.f, held_values = 0.f;
  int first_held = 0;
@else
  static constexpr float keys = 1.f;
@end

  static DEVICE float of_keys(const Params &params, const Tensor &descales, Block rows, int key) {
    const int head = kv_head_of(params, rows.head);
    return load_descale(descales, rows.batch, head, ${key.ragged and "rows.kv_start" or 0}, key);
  }
@if key.e4m3 then

  static DEVICE float of_query(const Params &params, Block rows, int down) {
    const Block query = nearest_query(params, rows, down);
    return load_descale(params.q_descale, query.batch, query.head, ${key.ragged and "query.q_start" or 0}, query.row);
  }
@end

  DEVICE void begin_block(const Params &params, Block rows) {
@if by_block then
    of_rows = PerRow::all(1.f), first_held = -1;
@else
    of_rows = PerRow::all(of_keys(params, params.k_descale, rows, 0));
    values = of_keys(params, params.v_descale, rows, 0);
@end
@if key.e4m3 and not layout.packs_heads then
    of_rows = PerRow::all(of_rows.at[0] * of_query(params, rows, 0));  // a warp's rows share their descale
@elseif key.e4m3 then
    UNROLL for (int r = 0; r < PerRow::SIZE; r++) of_rows.at[r] *= of_query(params, rows, Scores::lane_row(r));
@end
  }
@if by_block then

  DEVICE void begin_tile(Places at) {
    const Params &params = at.params;
    const u32 block = (u32)at.first_key / DESCALE_ROWS;
    if (first_held != block / 32 * 32) {
      first_held = block / 32 * 32;
      const int last_key = sequence_of(params, at.rows).kv_length - 1;
      const int key = min(int((first_held + lane_index()) * DESCALE_ROWS), last_key);
      held_keys = of_keys(params, params.k_descale, at.rows, key);
      held_values = of_keys(params, params.v_descale, at.rows, key);
    }
    const int to_holder = lane_index() ^ block % 32;
    keys = shuffle_xor(held_keys, to_holder), values = shuffle_xor(held_values, to_holder);
  }
@end

  DEVICE PerRow of_scores() const {
    return per_row([&](int r) { return of_rows.at[r] * keys; });
  }
  DEVICE void on_scores(Where at, Scores &scores, Scores &) const {
    if (!FOLDS || at.step != STEADY) scores.scale(of_scores());
  }
  DEVICE void on_gain(Where at, PerRow &gain) const {
    if (FOLDS && at.step == STEADY) gain = of_scores();
  }

  // The output is kept in the units of the tile of V that comes next.
  template <class Sums> DEVICE void on_output(Where at, Sums &output) const {
@if by_block then
    if (at.step != FIRST && warp_any(output.unit != values)) output.scale_values(output.unit / values);
@end
    output.unit = values;
  }
};
