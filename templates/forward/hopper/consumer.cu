@local frozen = schedule.max == "frozen"
@local modified = layout.modified
@local turns = layout.groups > 1 and schedule.turns or "off"
// ---- Consumers: each warpgroup computes 64 rows of every block ----

DEVICE void store_rows_without_keys(const Params &params, Block rows) {
@if key.cache then
  if (mistake_of(rows)) return store_mistaken_rows(params, rows), warp_sync();
@end
@if layout.packs_heads then
  if (row_exists(params, rows, 0)) store_rows(params, rows, Softmax(), Output{});
@else
  constexpr int PIECES = BLOCK_COLUMNS / 8;
  const int slice_offset = 2 * first_column_of(rows);
  ROLLED for (int i = lane_index(); i < 16 * PIECES; i += 32)
    global_store_if(row_exists(params, rows, i / PIECES),
                    query_address(params, params.out, rows, i / PIECES) + slice_offset + i % PIECES * 16, {});
  if (params.lse)
    UNROLL for (int half = 0; half < 2; half++)
      store_lse(params, rows, half, ${key.sinks and "sink_of(params, rows, half)" or "-infinity()"});
@end
}

struct Consumer {
  const Params &params;
  const int group, warp_row;
  QRing q;
  KRing k;
  VRing v;
  WorkQueue unfinished;  // the oldest item not yet given back
  Block rows;  // this warp's share of the current block
  Query query;
@if modified then
  Modifiers modifiers;
@end
@if layout.has_e4m3 then
  Descales descales;
@end
  Softmax softmax;
  Weights weights;
  Output output;
  bool accumulate;  // whether `output` already belongs to the same block as `weights`

  DEVICE Consumer(const Params &params, int warp)
      : params(params), group(warp / 4), warp_row(16 * warp), weights(), output(), accumulate(false) {
    if (Q_RINGS > 1) q.which = group;
  }
@if turns ~= "off" then

  // Warpgroups take turns on the tensor cores, so that one's softmax runs under another's products.
  DEVICE void await_turn() const { barrier_sync(1 + group, 256); }
  DEVICE void end_turn() const { barrier_arrive(group == GROUPS - 1 ? 1 : 2 + group, 256); }
@end

  DEVICE void start_output() {
    v.await_full();
    issue_output(output, weights, v, accumulate);
  }

  DEVICE void await_output() {
    wgmma_wait<0>();
    pin(output.at), pin(weights.at);
  }

  // This warp's share of the oldest item. Reading it again saves holding it in registers.
  DEVICE Block unfinished_rows() const { return warp_uniform(unfinished.read().block).down(warp_row); }

  DEVICE void finish_block(const Softmax &finished) {
@if key.e4m3 then
    withdraw({params, unfinished_rows()}, finished, output);
@end
@if frozen then
    const bool exact = unfinished.read().order == COMPUTE_EXACTLY;
    if (exact) tma_await_stores();  // the failed attempt must land first
    const bool trusted = store_rows(params, unfinished_rows(), finished, output);
    if (!trusted && !exact) shared_store_word(unfinished.failure_flag(), 1);
    warp_sync();
@else
    store_rows(params, unfinished_rows(), finished, output);
@end
    unfinished.release();
  }

  // Ends a block when there is no next tile to overlap it with.
  DEVICE void drain() {
    start_output();
    wgmma_commit();
    await_output();
    v.release();
    finish_block(softmax);
  }

  // The scores and softmax of one tile, overlapped with P V for the tile before, if that is in flight.
  template <Step STEP> DEVICE void step(int tile, bool in_flight = true) {
    if (STEP == FIRST) {
      q.await_full();
@if layout.q_register_steps > 0 then
      query.load(q, warp_row);
@end
    }
    ${schedule.rounding == "after" and "if (STEP == FIRST) " or ""}k.await_full();

@if key.block_descales then
    descales.begin_tile(params, rows, tile);
@end
    Scores scores;
@if turns ~= "off" then
    await_turn();
@end
    query.issue_scores(scores, q, k, group);
    wgmma_commit();
@if turns == "scores" then
    end_turn();
@end
    if (in_flight) start_output();
    wgmma_commit();  // even if empty: ptxas serializes the products when a wait's count depends on a branch
@if turns == "both" then
    end_turn();
@end

    wgmma_wait<1>();
    pin(scores.at);
    k.release();
    if (${layout.q_register_steps == layout.q_steps and "STEP == FIRST" or "tile == 0"}) q.release();

    const Softmax finished = softmax;
@if layout.has_e4m3 then
    descales.apply<STEP == STEADY>(scores, softmax);
@end
@if modified then
    modifiers.apply(params, scores, rows, tile);
@end
    if (STEP != STEADY) mask_scores(params, scores, rows, tile);
    const Decay decay = STEP == STEADY ? softmax.steady_step(params, scores)
                                       : softmax.exact_step<STEP == FIRST>(params, scores);
    pin(scores.at);

@if schedule.rounding == "after" then
    // Waiting for the next K here ends the basic block; ptxas would otherwise lift the wait below over the softmax.
    if (tile > 0) k.await_full();
@end
    await_output();
    if (in_flight) v.release();
    softmax.finish_step<STEP == STEADY>(params, decay, scores, weights, output);
@if layout.has_e4m3 then
    descales.end_tile(softmax, output);
@end
@if key.e4m3 then
    if (STEP != FIRST) deposit({params, rows}, tile, softmax, output);
@end
@if key.dropout then
    drop_weights(params, weights, rows, tile);
@end
    pin(weights.at), pin(output.at);
    if (STEP == FIRST && in_flight) finish_block(finished);
    accumulate = STEP != FIRST;
  }

  // Returns whether the call still has its workspace.
  DEVICE bool run() {
@if turns ~= "off" then
    if (group == GROUPS - 1) end_turn();
@end
    bool in_flight = false;  // whether the last block's final P V is still to be issued
    ROLLED for (WorkQueue queue;; queue.advance()) {
      queue.await_full();
      const WorkItem item = queue.read();
      const Block block = warp_uniform(item.block);
      const int order = warp_uniform(item.order);
      rows = block.down(warp_row);
      KeyTiles tiles = key_tiles(params, block.down(64 * group), 64);
      const int unseen = key_tiles(params, block, BLOCK_M).count - tiles.count;  // loaded for other warpgroups

@if turns ~= "off" then
      if (unseen > 0) await_turn(), end_turn();
@end
      if (in_flight && (unseen > 0 || tiles.count == 0)) {
        drain();
        in_flight = false;
      }
      if (order == STOP) return${layout.trusts_workspace and " block.head == 0" or " true"};
      ROLLED for (int i = 0; i < unseen; i++) {
@if turns ~= "off" then
        if (i > 0) await_turn(), end_turn();
@end
        k.skip(), v.skip();
      }
      if (tiles.count == 0) {
        if (unseen > 0) q.skip();
        store_rows_without_keys(params, unfinished_rows());
        unfinished.release();
        continue;
      }

@if modified then
      modifiers.begin_block(params, block);
@end
@if layout.has_e4m3 then
      descales.begin_block(params, rows);
@end
      step<FIRST>(tiles.count - 1, in_flight);
@if frozen then
      if (order == COMPUTE_EXACTLY) tiles.steady = 0;
@end
      walk_tiles(params, *this, tiles.count - 2, tiles);
      in_flight = true;
    }
  }
};
