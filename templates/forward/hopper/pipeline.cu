// ---- Pipeline: rings of buffers in shared memory, between the producers and the consumers ----

constexpr int GROUPS = ${layout.groups}, CONSUMER_WARPS = 4 * GROUPS, THREADS = ${layout.threads};

${include("pipeline/hopper/rings.cu")}

constexpr int Q_RINGS = ${layout.q_rings}, Q_ROWS = BLOCK_M / Q_RINGS;
using QRing = TileRing<${schedule.q_stages}, ${layout.at.q_barriers}, ${layout.at.q}, Q_ROWS, ${layout.head_chunks}>;
using KRing = TileRing<${schedule.stages}, ${layout.at.k_barriers}, ${layout.at.k}, BLOCK_N, ${layout.head_chunks},
                       false, ${layout.reformat.k}>;
using VRing = TileRing<${schedule.stages}, ${layout.at.v_barriers}, ${layout.at.v}, BLOCK_N, ${layout.value_chunks},
                       ${layout.interleaved}, ${layout.reformat.v}, ${layout.v_padding}>;
@if layout.has_e4m3 then

constexpr int FIRST_REFORMATTER = ${layout.first_reformatter}, REFORMATTERS = ${layout.reformatters};  // warps
template <class Tiles> DEVICE void init_tiles() {
  const bool reformatted = Tiles().landed() != Tiles().full();
  Tiles().init(CONSUMER_WARPS, reformatted ? REFORMATTERS : 1);
  for (Tiles tiles; reformatted && tiles.lap == 0; tiles.advance()) mbarrier_init(tiles.landed(), 1);
}
@end

${include("forward/hopper/queue.cu")}
@if layout.ones_bytes > 0 then

constexpr u32 ONES_BYTES = ${layout.ones_bytes};
DEVICE u32 ones_block() { return shared_base() + ${layout.at.ones}; }
@end

DEVICE void init_shared_memory() {
  if (thread_index() == 0) {
    for (QRing q; q.which < Q_RINGS; q.which++) q.init(CONSUMER_WARPS / Q_RINGS);
    ${layout.has_e4m3 and "init_tiles<KRing>(), init_tiles<VRing>()" or "KRing().init(), VRing().init()"};
    WorkQueue().init(CONSUMER_WARPS + ${(key.paged and 1 or 0) + layout.reformatters});
    mbarrier_init(work_wanted(), 1);
    for (WorkQueue queue; MAY_FAIL && queue.lap == 0; queue.advance()) shared_store_word(queue.failure_flag(), 0);
  }
@if layout.ones_bytes > 0 then
  for (u32 at = 16 * thread_index(); at < ONES_BYTES; at += 16 * THREADS)
    shared_store(ones_block() + at, {{ONES, ONES, ONES, ONES}});
@end
@if layout.v_padding > 0 then
  for (VRing v; thread_index() < 64 && v.lap == 0; v.advance())
    shared_store(v.tile() + VRing::STAGE_GAP - 16 * (thread_index() + 1), {{ONES, ONES, ONES, ONES}});
@end
  fence_async_proxy();
  cta_sync();
}
