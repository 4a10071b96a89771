// ---- Correction warps: they rescale both warpgroups' output in tensor memory, and write it out ----

// Its warps branch on votes: the compiler then keeps their state in uniform registers, without which it spills.
struct Corrector {
  struct Group {
    MessageRing messages;
    WeightRing weights;
    TileRange tiles;
  };

  const Params &params;
  const int lane;  // its first in tensor memory
  Group groups[GROUPS];

  DEVICE Corrector(const Params &params, int quarter) : params(params), lane(32 * quarter) {
    UNROLL for (int g = 0; g < GROUPS; g++) groups[g].messages.which = groups[g].weights.which = g;
  }

  // They change places, so that one copy of the code serves both.
  template <class Visit> DEVICE void each_group(Visit visit) {
    ROLLED for (int g = 0; g < GROUPS; g++) {
      visit(groups[0], g);
      const Group visited = groups[0];
      groups[0] = groups[GROUPS - 1], groups[GROUPS - 1] = visited;
    }
  }

  DEVICE Output await_output(const Group &group, int g) const {
    await_cells(group.weights.free(), group.weights.lap ^ 1);
    return {{}, tensor_address(lane, output_column(g)), true};
  }

  // A block's first P V overwrites the output.
  DEVICE void correct(Group &group, int g, int tile) {
    if (tile >= group.tiles.count) return;
    const bool is_steady = tile < group.tiles.steady && tile >= group.tiles.last_steady;
    if (tile < group.tiles.count - 1 && (CORRECTS_STEADY_TILES || !is_steady)) {
      const Four factors = group.messages.receive();
      const Output output = await_output(group, g);
      if (warp_any(factors.at[0] != 1.f || factors.at[1] != 1.f)) output.scale(factors.at[0], factors.at[1]);
      pass_cells_on(group.weights.full());
    }
    group.weights.advance();
  }

  // Returns whether this lane's results can be trusted.
  DEVICE bool finish(Group &group, int g, Block block) {
    const Block rows = block.down(GROUP_ROWS * g + lane);
@if key.cache then
    if (warp_any(mistake_of(rows))) return store_mistaken_rows(params, rows), true;
@end
    Softmax softmax;
    Output output = {};
    if (tiles_of_group(params, block, COMPUTE, g).count > 0) {
      const Four last = group.messages.receive();
      output = await_output(group, g), output.unit = last.at[2];
      softmax.max.top.at[0] = last.at[0], softmax.sum.resume({{last.at[1]}});
    }
    const bool trusted = !row_exists(params, rows, 0) || store_rows(params, rows, softmax, output);
    if (output.has_keys) pass_cells_on(group.weights.full());
    return trusted;
  }

  // Returns whether the call still has its workspace.
  DEVICE bool run() {
    each_group([&](Group &group, int) { pass_cells_on(group.weights.full()); });
    ROLLED for (WorkQueue queue;; queue.release()) {
      const WorkItem item = queue.look();
      if (item.order == STOP) return item.block.head == 0;
      each_group([&](Group &group, int g) { group.tiles = tiles_of_group(params, item.block, item.order, g); });
      ROLLED for (int tile = key_tiles(params, item.block, BLOCK_M).count - 1; tile >= 0; tile--)
        each_group([&](Group &group, int g) { correct(group, g, tile); });
      each_group([&](Group &group, int g) {
        const WorkItem again = queue.look();  // which saves holding it in registers
        const bool failed = warp_any(!finish(group, g, again.block));
        if (failed && again.order == COMPUTE) shared_store_word(queue.failure_flag(), 1);
      });
    }
  }
};
