@local modified, scattered = layout.modified, key.paged or layout.has_tile_lists
@for _, part in ipairs({ "forward/preamble", "pipeline/ampere/tiles", "tile/writer", "forward/epilogue", "forward/ampere/products",
@                        "forward/walk" }) do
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
@if layout.has_e4m3 then
  Descales descales;
@end
  Softmax softmax[ROW_TILES];
  Output output[ROW_TILES] = {};

  DEVICE Warp(const Params &params, Block block, int warp_row)
      : params(params), block(block), query{warp_row} {
@if modified then
    modifiers.begin_block(params, block);
@end
@if layout.has_e4m3 then
    descales.begin_block(params, block);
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

  // Where tiles follow each other in memory, only the first needs aiming for, and only it can end early.
  template <class Tiles>
  DEVICE void load(Tiles &tiles, const Tensor &tensor, int column, int tile, u32 stages_on, bool may_be_first) {
@if scattered then
    const auto keys = key_place(params, block, kv_head_of(params, block.head), first_key_of(params, block, tile));
@end
@if key.paged then
    tiles.load_pages(params, tensor, stages_on, keys, column);
@elseif scattered then
    tiles.aim(tensor, ${key.cache and "cache_place(params, keys, 0)" or "keys"}, column);
    tiles.load(tensor, stages_on, keys_in(tile));
@else
    tiles.load(tensor, stages_on, may_be_first ? keys_in(tile) : BLOCK_N);
@end
  }
  DEVICE void load_k(int tile, u32 stages_on, bool may_be_first) {
    load(k, params.k, 0, tile, stages_on, may_be_first);
  }
  DEVICE void load_v(int tile, u32 stages_on, bool may_be_first) {
    load(v, params.v, first_column_of(block), tile, stages_on, may_be_first);
  }

  template <Step STEP> DEVICE void step(int tile) {
    await_tiles();
@if schedule.stages == 2 then
    if (tile > 0) load_k(tile - 1, 1, false), load_v(tile - 1, 1, false);
@else
    load_v(tile, 0, STEP != STEADY);
@end

@if key.block_descales then
    descales.begin_tile(params, block, tile);
@end
    Scores scores[ROW_TILES];
    if (STEP != UNSEEN) query.compute_scores(scores, k);
@if schedule.stages == 1 then
    await_tiles();
    if (tile > 0) load_k(tile - 1, 0, false);
@end

    if (STEP != UNSEEN) {
      Decay decay[ROW_TILES];
      Weights weights[ROW_TILES];
      UNROLL for (int r = 0; r < ROW_TILES; r++) {
@if layout.has_e4m3 then
        descales.apply<STEP == STEADY>(scores[r], softmax[r]);
@end
@if modified then
        modifiers.apply(params, scores[r], rows_of(r), tile);
@end
        if (STEP == EDGE) mask_scores(params, scores[r], rows_of(r), tile);
        decay[r] = STEP == EDGE ? softmax[r].exact_step<false>(params, scores[r])
                                : softmax[r].steady_step(params, scores[r]);
      }
      UNROLL for (int r = 0; r < ROW_TILES; r++)
        softmax[r].finish_step<STEP == STEADY>(params, decay[r], scores[r], weights[r], output[r]);
@if layout.has_e4m3 then
      UNROLL for (int r = 0; r < ROW_TILES; r++) descales.end_tile(softmax[r], output[r]);
@end
@if key.dropout then
      UNROLL for (int r = 0; r < ROW_TILES; r++) drop_weights(params, weights[r], rows_of(r), tile);
@end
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
@if not scattered then
    const auto first = key_place(params, block, kv_head_of(params, block.head), first_key_of(params, block, tile));
    const Place keys = ${key.cache and "cache_place(params, first, 0)" or "first"};
@end
    QTile q;
@if not layout.packs_heads then
    q.aim(params.q, query_place(params, block));
@end
@if not scattered then
    k.aim(params.k, keys), v.aim(params.v, keys, first_column_of(block));
@end
@if layout.packs_heads then
    gather_queries<BLOCK_M, THREADS>(params, block, q.base(), thread_index());
@else
    q.load(params.q, 0, row_count(params, block) - block.row);
@end
    load_k(tile, 0, true);
@if schedule.stages == 2 then
    load_v(tile, 0, true);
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

KERNEL(THREADS, ${schedule.ctas}) void ${symbol}(ARGUMENT(Params) params) {
@if layout.trusts_workspace then
  if (thread_index() == 0) stamp_workspace(params);
  if (cta_any(thread_index() == 0 && !params.is_first_launch && !owns_workspace(params)))
    return spoil_results(params, thread_index(), THREADS);
@end
@if key.ragged then
  if (cta_index() >= warp_uniform(block_count(params))) return;  // the host knows only a bound
@end
  const Block block = warp_uniform(block_at(params, cta_index()));
  const int warp_row = warp_uniform(thread_index() / 32 * WARP_ROWS);
@if key.cache then
  if (mistake_of(block)) {
    ROLLED for (int down = 0; down < WARP_ROWS; down += 16) store_mistaken_rows(params, block.down(warp_row + down));
    return;
  }
@end
@if layout.may_fail then
  ROLLED for (bool exactly = false;; exactly = true) {
    const bool trusted = Warp(params, block, warp_row).run(exactly);
    if (exactly || !warp_uniform(cta_any(!trusted))) return;
  }
@else
  Warp(params, block, warp_row).run();
@end
}
