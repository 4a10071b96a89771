// ---- Pipeline: one ring of tiles serves as both K and V ----

constexpr int CONSUMER_WARPS = 8, THREADS = ${layout.threads};

${include("pipeline/hopper/rings.cu")}

constexpr int Q_RINGS = 1, REFORMATTERS = ${layout.reformatters};
using QRing = TileRing<1, ${layout.at.q_barriers}, ${layout.at.q}, BLOCK_M, ${layout.head_chunks}>;
using KRing = TileRing<${schedule.stages}, ${layout.at.k_barriers}, ${layout.at.k}, BLOCK_N, ${layout.head_chunks},
                       false, ${key.e4m3_kv and "WIDEN" or "AS_IS"}>;

// A warpgroup's columns of a tile.
struct VRing {
  static constexpr u32 CHUNK_GAP = KRing::CHUNK_GAP;
  const u32 address;

  DEVICE u32 tile() const { return address; }
};

// A warp passes its weights to the warp that has the same rows in the other warpgroup. Both hold them alike, so they
// go as they lie in the registers. So do each row's decay and top score.
struct Handoff : Ring<1, ${layout.at.handoff_barriers}> {
  static constexpr int PIECES = Weights::SIZE / 4;

  DEVICE u32 piece(int index) const {
    return shared_base() + ${layout.at.handoff} + 16 * (128 * index + 32 * which + lane_index());
  }

  DEVICE void send(const Weights &weights, Decay decay, const Softmax &softmax) {
    const auto factor = [&](int r) { return float_to_bits(decay.needed ? decay.factor.at[r] : 1.f); };
    const auto top = [&](int r) { return float_to_bits(softmax.max.top.at[r]); };
    await_free();
    UNROLL for (int i = 0; i < PIECES; i++)
      shared_store(piece(i), {{weights.at[4 * i], weights.at[4 * i + 1], weights.at[4 * i + 2], weights.at[4 * i + 3]}});
    shared_store(piece(PIECES), {{factor(0), factor(1), top(0), top(1)}});
    publish();
  }

  DEVICE Decay receive(Weights &weights, Softmax &softmax) {
    await_full();
    UNROLL for (int i = 0; i < PIECES; i++) {
      const Words words = shared_load(piece(i));
      UNROLL for (int j = 0; j < 4; j++) weights.at[4 * i + j] = words.at[j];
    }
    const Words rows = shared_load(piece(PIECES));
    warp_sync();
    release();
    const PerRow factor = per_row([&](int r) { return bits_to_float(rows.at[r]); });
    softmax.max.top = per_row([&](int r) { return bits_to_float(rows.at[2 + r]); });
    return {warp_any(any_row([&](int r) { return factor.at[r] != 1.f; })), factor};
  }
};

${include("forward/hopper/queue.cu")}

DEVICE void init_shared_memory() {
  if (thread_index() == 0) {
    QRing().init(CONSUMER_WARPS / 2), KRing().init(CONSUMER_WARPS, max(REFORMATTERS, 1));
    for (KRing k; REFORMATTERS > 0 && k.lap == 0; k.advance()) mbarrier_init(k.landed(), 1);
    for (Handoff handoff; handoff.which < CONSUMER_WARPS / 2; handoff.which++) handoff.init(1);
    WorkQueue().init(CONSUMER_WARPS + 1 + REFORMATTERS);
    mbarrier_init(work_wanted(), 1);
  }
  fence_async_proxy();
  cta_sync();
}
