${include("pipeline/blackwell/products.cu")}

// ---- Issuer: one warp issues every product. The warpgroups alternate, and P V runs a tile behind, across blocks too ----

DEVICE void issue_output(int group, const VRing &v, bool accumulate) {
  constexpr int STEPS = BLOCK_N * 128 / ROWS_STEP_BYTES, PLAIN = ${layout.plain_columns};
  const InTensorMemory weights = {weights_column(group)};
  if (PLAIN > 0)
    issue_product<STEPS>(output_column(group), GROUP_ROWS, PLAIN, weights, Transposed{v.tile(), VRing::CHUNK_GAP}, accumulate);
@if schedule.row_sum == "ones" then
  // The gap after V's last chunk leads to the ones, so the row sum comes with the product.
  const u32 last_chunk = v.tile() + ${layout.value_chunks - 1} * VRing::CHUNK_GAP;
  issue_product<STEPS>(output_column(group) + PLAIN, GROUP_ROWS, ${layout.output_columns} - PLAIN, weights,
                       Transposed{last_chunk, ones_block() - last_chunk, true}, accumulate);
@elseif schedule.row_sum == "mma" then
  UNROLL for (int step = 0; step < STEPS; step++)
    issue_product<1>(output_column(group) + SUM_COLUMN, GROUP_ROWS, 16, InTensorMemory{weights.at(step)},
                     KMajor<VRing>{ones_block()}, accumulate || step > 0);
@end
}

struct Issuer {
  struct Group {
    QRing q;
    ScoreRing scores;
    WeightRing weights;
    int tiles = 0;
    bool owes = false, accumulates = false;  // of the P V for the tile before
  };

  const Params &params;
  KRing k;
  VRing v;
  TakenRing taken;
  Group groups[GROUPS];
  bool holds_v = false;

  DEVICE Issuer(const Params &params) : params(params) {
    UNROLL for (int g = 0; g < GROUPS; g++) groups[g].q.which = g % Q_RINGS, groups[g].scores.which = groups[g].weights.which = g;
  }

  // Even rows that see no key of the block free their Q.
  DEVICE void multiply_keys(int g, int tile) {
    Group &group = groups[g];
    const bool sees_tile = tile < group.tiles;
    group.q.await_full(), k.await_full(), fence_gathered_tiles(params);
    if (sees_tile) await_cells(taken.free(), taken.lap ^ 1), taken.advance();
    if (elect_one()) {
      const KMajor<QRing> rows = {group.q.tile() + g / Q_RINGS * GROUP_ROWS * 128};
      if (sees_tile) {
        issue_product<${layout.q_steps}>(scores_column(g), GROUP_ROWS, BLOCK_N, rows, KMajor<KRing>{k.tile()}, false);
        tensor_commit(group.scores.full());
      }
      if (tile == 0) tensor_commit(group.q.free());
      if (g == GROUPS - 1) tensor_commit(k.free());
    }
    if (tile == 0) group.q.advance();
    if (g == GROUPS - 1) k.advance();
  }

  DEVICE void multiply_values(int g) {
    Group &group = groups[g];
    if (group.owes) {
      v.await_full(), fence_gathered_tiles(params);
      await_cells(group.weights.full(), group.weights.lap);
      if (elect_one()) issue_output(g, v, group.accumulates), tensor_commit(group.weights.free());
      group.weights.advance();
    }
    if (g == GROUPS - 1 && holds_v) {
      if (elect_one()) tensor_commit(v.free());
      v.advance();
    }
  }

  DEVICE void step(int tile) {
    UNROLL for (int g = 0; g < GROUPS; g++) {
      if (WEIGHTS_ARE_APART) multiply_keys(g, tile);
      multiply_values(g);
      if (!WEIGHTS_ARE_APART) multiply_keys(g, tile);
      groups[g].owes = tile < groups[g].tiles, groups[g].accumulates = tile + 1 < groups[g].tiles;
    }
    holds_v = true;
  }

  // Ends a block when there is no next tile to overlap it with.
  DEVICE void drain() {
    UNROLL for (int g = 0; g < GROUPS; g++) multiply_values(g), groups[g].owes = false;
    holds_v = false;
  }

  DEVICE void run() {
    ROLLED for (WorkQueue queue;; warp_sync()) {
      const WorkItem item = queue.take();
      const int tiles = key_tiles(params, item.block, BLOCK_M).count;
      UNROLL for (int g = 0; g < GROUPS; g++) groups[g].tiles = tiles_of_group(params, item.block, item.order, g).count;
      if (tiles == 0) drain();
      if (item.order == STOP) break;
      ROLLED for (int tile = tiles - 1; tile >= 0; tile--) step(tile);
    }
    // The last commits must find shared memory still there.
    ROLLED for (u32 stage = 0; stage < VRing::SIZE; stage++) v.await_free(), v.advance();
  }
};
