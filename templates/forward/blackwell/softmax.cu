// ---- Softmax warps: a thread turns one row's scores into weights. It never touches the output ----

constexpr bool MAY_THAW = ${layout.may_thaw};  // a tile's decay is then not known until its weights are rounded

// It stands for the output, and collects what the correction warps must do to that.
struct Correction {
  float unit = 1.f, of_values = 1.f, of_sum = 1.f;

  DEVICE void decay(Decay decay) {
    if (decay.needed) of_values *= decay.factor.at[0], of_sum *= decay.factor.at[0];
  }
  DEVICE void scale_values(float factor) { of_values *= factor; }
};

struct SoftmaxWarp {
  const Params &params;
  const int group, lane;  // its first in tensor memory
  ScoreRing score_ring;
  WeightRing weight_ring;
  MessageRing messages;
  Block rows;  // this warp's share of the current block
  Features features;
  Softmax softmax;
  Correction owed;

  DEVICE SoftmaxWarp(const Params &params, int group, int quarter) : params(params), group(group), lane(32 * quarter) {
    score_ring.which = weight_ring.which = messages.which = group;
  }

  template <Step STEP> DEVICE void step(int tile) {
    const Where at = {params, rows, STEP, tile};
    Scores scores;
    Weights weights;
    features.begin_tile(at);
    take_scores(scores);

    features.on_output(at, owed);
    const Decay decay = exponentiate<STEP>(at, features, softmax, scores, [&](Decay early) {
      if (!MAY_THAW) owed.decay(early), ask_for_correction<STEP>();
    });
    round_weights<STEP>(params, softmax, MAY_THAW ? decay : Decay{}, scores, weights, owed);
    if (MAY_THAW) ask_for_correction<STEP>();

    features.on_weights(at, weights);
    give_weights<STEP>(weights);
  }

  DEVICE void take_scores(Scores &scores) {
    await_cells(score_ring.full(), score_ring.lap), score_ring.advance();
    tensor_load_rows<BLOCK_N>(tensor_address(lane, scores_column(group)), scores.at);
    tensor_await_loads(), pin(scores.at);
    pass_cells_on(TakenRing().free());
  }

  template <Step STEP> DEVICE void ask_for_correction() {
    if (STEP == EDGE || (STEP == STEADY && CORRECTS_STEADY_TILES)) messages.send({{owed.of_values, owed.of_sum}});
    owed.of_values = owed.of_sum = 1.f;
  }

  // Where the correction warps take no part, it arrives for them too.
  template <Step STEP> DEVICE void give_weights(const Weights &weights) {
    if (WEIGHTS_ARE_APART) await_cells(weight_ring.free(), weight_ring.lap ^ 1), weight_ring.advance();
    tensor_store_rows<Weights::SIZE>(tensor_address(lane, weights_column(group)), weights.at);
    tensor_await_stores();
    pass_cells_on(weight_ring.full(), STEP == STEADY && !CORRECTS_STEADY_TILES ? 2 : 1);
  }

  DEVICE void run() {
    ROLLED for (WorkQueue queue;; warp_sync()) {
      const WorkItem item = queue.take();
      if (item.order == STOP) return;
      const TileRange tiles = tiles_of_group(params, item.block, item.order, group);
      if (tiles.count == 0) continue;
      rows = item.block.down(GROUP_ROWS * group + lane);
      features.begin_block(params, rows);
      step<FIRST>(tiles.count - 1);
      walk_tiles(params, *this, tiles.count - 2, tiles);
      messages.send({{softmax.max.top.at[0], softmax.sum.total(0, 0.f), owed.unit}});
    }
  }
};
