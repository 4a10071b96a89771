// ---- Main loop: a CTA computes one block, and each warp ROW_TILES fragments of its rows ----

#define EACH_ROW_TILE UNROLL for (int t = 0; t < ROW_TILES; t++)

struct Warp {
  const Params &params;
  const Block block;
  Query query;
  Loader loader;
  Features features;
  Softmax softmax[ROW_TILES];
  Output output[ROW_TILES] = {};

  DEVICE Warp(const Params &params, Block block, int warp_row)
      : params(params), block(block), query{warp_row}, loader{params, block} {
    constexpr int EIGHTHS[] = {${table.concat(layout.tensor_eighths, ", ")}};
    features.begin_block(params, block);
    EACH_ROW_TILE softmax[t].share.eighths = EIGHTHS[t];
  }

  DEVICE Block rows_of(int row_tile) const { return block.down(query.warp_row + 16 * row_tile); }

  template <Step STEP> DEVICE void step(int tile) {
    const auto at = [&](int t) { return Where{params, rows_of(t), STEP, tile}; };
    loader.await_k(tile, STEP != STEADY);
    features.begin_tile(Where{params, block, STEP, tile});
    Scores scores[ROW_TILES];
    if (STEP != UNSEEN) query.compute_scores(scores, loader.k);
    loader.await_v(tile);

    if (STEP != UNSEEN) {
      Decay decay[ROW_TILES];
      Weights weights[ROW_TILES];
      EACH_ROW_TILE decay[t] = exponentiate<STEP>(at(t), features, softmax[t], scores[t]);
      EACH_ROW_TILE round_weights<STEP>(params, softmax[t], decay[t], scores[t], weights[t], output[t]);
      EACH_ROW_TILE features.on_output(at(t), output[t]);
      EACH_ROW_TILE features.on_weights(at(t), weights[t]);
      accumulate_output(output, weights, loader.v);
    }
    loader.advance();
  }

  DEVICE void begin_steady() { EACH_ROW_TILE output[t].decay(softmax[t].max.begin_steady(params, softmax[t].sum)); }

  // Returns whether this lane's results can be trusted.
  DEVICE bool run(bool exactly) {
    int tile = key_tiles(params, block, BLOCK_M).count - 1;
    if (tile >= 0) loader.start(tile), query.hold();

    TileRange tiles = key_tiles(params, rows_of(0), WARP_ROWS);
    ROLLED for (; tile >= tiles.count; tile--) step<UNSEEN>(tile);
    if (exactly) tiles.steady = 0;
    walk_tiles(params, *this, tile, tiles);

    bool trusted = true;
    EACH_ROW_TILE trusted &= store_rows(params, rows_of(t), softmax[t], output[t]);
    return trusted;
  }
};
