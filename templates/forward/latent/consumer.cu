// ---- Consumers: the first warpgroup computes the weights, and both multiply them by their own columns ----
//
// A tile's products do not overlap the next one's. That would hold both stages, and leave none to load into.

template <int GROUP> struct Consumer {
  const Params &params;
  const int warp_row;
  QRing q;
  KRing k;
  Handoff handoff;
  Block rows;  // this warp's share of the current block
  Features features;
  Softmax softmax;
  Output output;

  DEVICE Consumer(const Params &params, int warp) : params(params), warp_row(16 * warp) { handoff.which = warp; }

  template <Step STEP> DEVICE void compute_weights(Where at, Weights &weights) {
    Scores scores;
    Query().issue_scores(scores, q, k, 0);
    wgmma_wait<0>(), pin(scores.at);
    if (at.tile == 0) q.release();
    const Decay decay = exponentiate<STEP>(at, features, softmax, scores);
    scores.round(weights);
    handoff.send(weights, decay, softmax);
    output.decay(decay);
  }

  DEVICE void receive_weights(Weights &weights) {
    const Decay decay = handoff.receive(weights, softmax);
    softmax.sum.scale(decay.factor);
    output.decay(decay);
  }

  template <Step STEP> DEVICE void step(int tile) {
    const Where at = {params, rows, STEP, tile};
    Weights weights;
    features.begin_tile(at);
    k.await_full(), fence_gathered_tiles(params);
    if constexpr (GROUP == 0) compute_weights<STEP>(at, weights);
    else receive_weights(weights);
    features.on_output(at, output);
    pin(weights.at), pin(output.at);

    issue_output(output, weights, {k.tile() + GROUP * BLOCK_COLUMNS / 64 * KRing::CHUNK_GAP}, true);
    wgmma_commit();
    wgmma_wait<0>(), pin(output.at), pin(weights.at);
    k.release();
    softmax.template add_rounded<STEP>(weights);
  }

  DEVICE void compute_block(Block block) {
    rows = block.down(warp_row), rows.column = GROUP * BLOCK_COLUMNS;
    if (mistake_of(rows)) return store_mistaken_rows(params, rows), warp_sync();
    TileRange tiles = key_tiles(params, block, BLOCK_M);
    softmax = Softmax(), output = Output{};
    if (GROUP == 0 && tiles.count > 0) q.await_full();
    if (tiles.count > 0) features.begin_block(params, rows);
    if constexpr (GROUP == 0) walk_tiles(params, *this, tiles.count - 1, tiles);
    else ROLLED for (int tile = tiles.count - 1; tile >= 0; tile--) step<EDGE>(tile);
    if (row_exists(params, rows, 0)) store_rows(params, rows, softmax, output);
  }

  // Returns whether the call still has its workspace.
  DEVICE bool run() {
    ROLLED for (WorkQueue queue;; queue.release()) {
      queue.await_full();
      const WorkItem item = queue.read();
      const Block block = warp_uniform(item.block);
      if (warp_uniform(item.order) == STOP) return block.head == 0;
      compute_block(block);
    }
  }
};
