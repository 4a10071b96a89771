@local at = sweep.at
// ---- Pipeline: a tile of keys stays while the blocks of rows go round ----

constexpr bool HAS_D_K = ${sweep.d_k}, HAS_D_V = ${sweep.d_v};  // dQ comes with dK

using QRing = TileRing<${sweep.stages}, ${at.q_barriers}, ${at.q}, BLOCK_M, ${layout.head_chunks}>;
using DOutRing = TileRing<${sweep.stages}, ${at.d_out_barriers}, ${at.d_out}, BLOCK_M, ${layout.value_chunks}>;
using KRing = TileRing<${sweep.kv_stages}, ${at.k_barriers}, ${at.k}, BLOCK_N, ${layout.head_chunks}>;
using VRing = TileRing<${sweep.kv_stages}, ${at.v_barriers}, ${at.v}, BLOCK_N, ${layout.value_chunks}>;
using GradientRing =
    TileRing<${schedule.gradient_stages}, ${at.gradient_barriers}, ${at.gradients}, BLOCK_N, BLOCK_M / 64>;  // dS
using PieceRing = Ring<${schedule.piece_stages}, ${at.piece_barriers}>;  // dQ
constexpr int SENDERS = ${layout.senders};
using BatonRing = Ring<SENDERS, ${at.baton_barriers}>;

// They come and go with Q.
DEVICE Statistics statistics_beside(const QRing &q) {
  return {shared_base() + ${at.statistics} + q.stage * STATISTICS_BYTES};
}

// A work item names a tile and a part. A negative first key means that none is left.
@local fields = {}
@for _, field in ipairs(layout.block_fields) do
@  fields[#fields + 1] = field == "row" and "tile.first_key" or "tile.sequence." .. field
@end
@for _, field in ipairs(layout.part_fields) do
@  fields[#fields + 1] = "tile.part." .. field
@end
struct WorkQueue : Ring<${layout.queue_slots}, ${at.queue_barriers}> {
  DEVICE u32 word(int index) const { return shared_base() + ${at.queue} + 4 * (${#fields} * stage + index); }

  DEVICE void post(KeyTile tile) {
    await_free();
@for index, field in ipairs(fields) do
    shared_store_word(word(${index - 1}), ${field});
@end
    mbarrier_arrive_if(true, full());
    advance();
  }

  DEVICE bool take(KeyTile &tile) {
    await_full();
    tile = {};
@for index, field in ipairs(fields) do
    ${field} = warp_uniform(shared_load_word(word(${index - 1})));
@end
    release();
    return tile.first_key >= 0;
  }
};

DEVICE void init_rings() {
  QRing().init(), DOutRing().init();
  if (!HAS_D_K) return KRing().init(), WorkQueue().init();
  KRing().init(4), VRing().init(), GradientRing().init(4, CONSUMER_WARPS);
  PieceRing().init(1, 4), BatonRing().init(), WorkQueue().init(CONSUMER_WARPS + 4 + SENDERS);
}
