@local modified = key.softcap or key.alibi
@for _, part in ipairs({ "common/fragments", "common/sequences", "common/blocks", "common/mask", "common/softmax",
@                        "ampere/tiles", "ampere/writer", "common/epilogue", "ampere/products", "common/walk" }) do
${include(part .. ".cu")}

@end
// ---- Main loop: a CTA computes one block, and each warp WARP_ROWS of its rows ----

struct Warp {
  const Params &params;
  const Block block;
  Query query;
  KTile k;
  VTile v;
@if modified then
  Modifiers modifiers;
@end
  Softmax softmax[ROW_TILES];
  Output output[ROW_TILES] = {};

  DEVICE Warp(const Params &params, Block block, int warp_row)
      : params(params), block(block), query{warp_row} {
@if modified then
    modifiers.begin_block(params, block);
@end
@if schedule.tensor_share > 0 then
@  for index = 1, layout.row_tiles do
    softmax[${index - 1}].eighths = ${layout.tensor_eighths[index]};
@  end
@end
  }

  DEVICE Block rows_of(int row_tile) const { return block.down(query.warp_row + 16 * row_tile); }
  DEVICE int keys_in(int tile) const {
    return sequence_of(params, block).kv_length - first_key_of(params, block, tile);
  }

  template <Step STEP> DEVICE void step(int tile) {
    await_tiles();
@if schedule.stages == 2 then
    if (tile > 0) k.load(params.k, 1), v.load(params.v, 1);
@else
    v.load(params.v, 0, STEP == STEADY ? BLOCK_N : keys_in(tile));
@end

    Scores scores[ROW_TILES];
    if (STEP != UNSEEN) query.compute_scores(scores, k);
@if schedule.stages == 1 then
    await_tiles();
    if (tile > 0) k.load(params.k);
@end

    if (STEP != UNSEEN) {
      Decay decay[ROW_TILES];
      Weights weights[ROW_TILES];
      UNROLL for (int r = 0; r < ROW_TILES; r++) {
@if modified then
        modifiers.apply(params, scores[r], rows_of(r), tile);
@end
        if (STEP == EDGE) mask_scores(params, scores[r], rows_of(r), tile);
        decay[r] = STEP == EDGE ? softmax[r].exact_step<false>(params, scores[r])
                                : softmax[r].steady_step(params, scores[r]);
      }
      UNROLL for (int r = 0; r < ROW_TILES; r++)
        softmax[r].finish_step<STEP == STEADY>(params, decay[r], scores[r], weights[r], output[r]);
      accumulate_output(output, weights, v);
    }
@if schedule.stages == 2 then
    k.stage ^= 1, v.stage ^= 1;
@end
  }

@if schedule.max == "surrogate" then
  DEVICE void begin_steady() { UNROLL for (int r = 0; r < ROW_TILES; r++) softmax[r].begin_steady(params, output[r]); }

@end
  DEVICE void load_first_tiles(int tile) {
    const Place keys = key_place(params, block, kv_head_of(params, block.head), first_key_of(params, block, tile));
    QTile q;
    q.aim(params.q, query_place(params, block)), k.aim(params.k, keys), v.aim(params.v, keys);
    q.load(params.q, 0, sequence_of(params, block).q_length - block.row);
    k.load(params.k, 0, keys_in(tile));
@if schedule.stages == 2 then
    v.load(params.v, 0, keys_in(tile));
@end
@if layout.q_register_steps > 0 then
    await_tiles();
    query.hold();
@end
  }

@if layout.may_fail then
  // Returns whether this lane's results can be trusted.
  DEVICE bool run(bool exactly) {
@else
  DEVICE void run() {
@end
    int tile = key_tiles(params, block, BLOCK_M).count - 1;
    if (tile >= 0) load_first_tiles(tile);

    KeyTiles tiles = key_tiles(params, rows_of(0), WARP_ROWS);
    ROLLED for (; tile >= tiles.count; tile--) step<UNSEEN>(tile);
@if layout.may_fail then
    if (exactly) tiles.steady = 0;
@end
    walk_tiles(params, *this, tile, tiles);

@if layout.may_fail then
    bool trusted = true;
    UNROLL for (int r = 0; r < ROW_TILES; r++) trusted &= store_rows(params, rows_of(r), softmax[r], output[r]);
    return trusted;
@else
    UNROLL for (int r = 0; r < ROW_TILES; r++) store_rows(params, rows_of(r), softmax[r], output[r]);
@end
  }
};

@if key.ragged then
KERNEL(PREPARE_THREADS, 1) void flasht_prepare(ARGUMENT(Params) params) { prepare_ragged_batch(params); }

@end
KERNEL(THREADS, ${schedule.ctas}) void ${symbol}(ARGUMENT(Params) params) {
@if key.ragged then
  if (cta_index() >= warp_uniform(block_count(params))) return;  // the host knows only a bound
@end
  const Block block = warp_uniform(block_at(params, cta_index()));
  const int warp_row = warp_uniform(thread_index() / 32 * WARP_ROWS);
@if layout.may_fail then
  ROLLED for (bool exactly = false;; exactly = true) {
    const bool trusted = Warp(params, block, warp_row).run(exactly);
    if (exactly || !warp_uniform(cta_any(!trusted))) return;
  }
@else
  Warp(params, block, warp_row).run();
@end
}
