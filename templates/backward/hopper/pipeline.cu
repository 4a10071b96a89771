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

${include("backward/hopper/queue.cu", { at = at })}

DEVICE void init_rings() {
  QRing().init(), DOutRing().init();
  if (!HAS_D_K) return KRing().init(), WorkQueue().init();
  KRing().init(4), VRing().init(), GradientRing().init(4, CONSUMER_WARPS);
  PieceRing().init(1, 4), BatonRing().init(), WorkQueue().init(CONSUMER_WARPS + 4 + SENDERS);
}
