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
  if (lane_index() < 16 && row_exists(params, rows, lane_index()))
    clear_residuals(params, query_place(params, rows.down(lane_index())));
  if (params.lse)
    UNROLL for (int r = 0; r < PerRow::SIZE; r++)
      store_lse(params, rows, r, result_of(params, rows, r, 0.f, -infinity()).lse);
@end
}

// A wait for the next K after the softmax ends the basic block there. ptxas would otherwise lift the wait for P V over
// the softmax, and round the weights between the exponentials.
constexpr bool AWAITS_K_AHEAD = ${schedule.rounding == "after"};
constexpr bool TRUSTS_WORKSPACE = ${layout.trusts_workspace};

struct Consumer {
  const Params &params;
  const int group, warp_row;
  const Turns turns;
  QRing q;
  KRing k;
  VRing v;
  WorkQueue unfinished;  // at the oldest item not yet given back
  Block rows;            // this warp's share of the current block
  Query query;
  Features features;
  Softmax softmax;
  Weights weights;
  Accumulator output;
  bool accumulate;  // whether `output` already belongs to the same block as `weights`

  DEVICE Consumer(const Params &params, int warp)
      : params(params), group(warp / 4), warp_row(16 * warp), turns{group}, weights(), output{}, accumulate(false) {
    if (Q_RINGS > 1) q.which = group;
  }

  // The scores and softmax of one tile, overlapped with P V for the tile before, if that is in flight.
  template <Step STEP> DEVICE void step(int tile, bool in_flight = true) {
    const auto at = [&] { return Where{params, rows, STEP, tile}; };
    if (STEP == FIRST) query.take(q, warp_row);
    if (STEP == FIRST || !AWAITS_K_AHEAD) k.await_full();
    fence_gathered_tiles(params);
    features.begin_tile(at());

    Scores scores;
    turns.await();
    query.issue_scores(scores, q, k, group);
    turns.after_scores();
    if (in_flight) issue_values();
    wgmma_commit();  // even if empty: ptxas serializes the products when a wait's count depends on a branch
    turns.after_values();

    wgmma_wait<1>(), pin(scores.at);
    k.release();
    if (Query::IS_HELD ? STEP == FIRST : tile == 0) q.release();
    const Softmax finished = softmax;
    const Decay decay = exponentiate<STEP>(at(), features, softmax, scores);
    pin(scores.at);

    if (AWAITS_K_AHEAD && tile > 0) k.await_full();
    await_values();
    if (in_flight) v.release();
    round_weights<STEP>(params, softmax, decay, scores, weights, output);
    if (STEP != FIRST) features.on_output(at(), output), output.promote({params, rows}, tile);
    features.on_weights(at(), weights);
    pin(weights.at), pin(output.at);

    if (STEP == FIRST && in_flight) finish_block(finished);
    if (STEP == FIRST) output.begin_block(), features.on_output(at(), output);
    accumulate = STEP != FIRST;
  }

  DEVICE void issue_values() {
    v.await_full(), fence_gathered_tiles(params);
    issue_output(output, weights, v, accumulate);
  }

  DEVICE void await_values() {
    wgmma_wait<0>();
    pin(output.at), pin(weights.at);
  }

  // This warp's share of the oldest item. Reading it again saves holding it in registers.
  DEVICE Block unfinished_rows() const { return warp_uniform(unfinished.read().block).down(warp_row); }

  DEVICE void finish_block(const Softmax &finished) {
    output.add_promoted(params, [&] { return unfinished_rows(); });
    const bool exact = MAY_FAIL && unfinished.read().order == COMPUTE_EXACTLY;
    if (exact) tma_await_stores();  // the failed attempt must land first
    const bool trusted = store_rows(params, unfinished_rows(), finished, output);
    if (!trusted && !exact) shared_store_word(unfinished.failure_flag(), 1);
    if (MAY_FAIL) warp_sync();
    unfinished.release();
  }

  // Ends a block when there is no next tile to overlap it with.
  DEVICE void drain() {
    issue_values();
    wgmma_commit();
    await_values();
    v.release();
    finish_block(softmax);
  }

  // Returns whether the call still has its workspace.
  DEVICE bool run() {
    turns.start();
    bool in_flight = false;  // whether the last block's final P V is still to be issued
    ROLLED for (WorkQueue queue;; queue.advance()) {
      queue.await_full();
      const WorkItem item = queue.read();
      const Block block = warp_uniform(item.block);
      const int order = warp_uniform(item.order);
      rows = block.down(warp_row);
      TileRange tiles = sits_out(block, group) ? TileRange{} : key_tiles(params, block.down(64 * group), 64);
      const int unseen = key_tiles(params, block, BLOCK_M).count - tiles.count;  // loaded for other warpgroups

      if (unseen > 0) turns.skip();
      if (in_flight && (unseen > 0 || tiles.count == 0)) {
        drain();
        in_flight = false;
      }
      if (order == STOP) return !TRUSTS_WORKSPACE || block.head == 0;
      ROLLED for (int i = 0; i < unseen; i++) {
        if (i > 0) turns.skip();
        k.skip(), v.skip();
      }
      if (tiles.count == 0) {
        if (unseen > 0) q.skip();
        if (!sits_out(block, group)) store_rows_without_keys(params, unfinished_rows());
        unfinished.release();
        continue;
      }

      features.begin_block(params, rows);
      step<FIRST>(tiles.count - 1, in_flight);
      if (MAY_FAIL && order == COMPUTE_EXACTLY) tiles.steady = 0;
      walk_tiles(params, *this, tiles.count - 2, tiles);
      in_flight = true;
    }
  }
};
