// ---- Poster: a producer warp posts work items, and loads Q ----

struct Poster {
  Scheduler scheduler;
  WorkQueue queue;
  int pauses = 0;

  DEVICE WorkItem post_next(const Params &params) {
    mbarrier_wait(work_wanted(), ~queue.stage & 1);
    queue.await_free();
    WorkItem item = {{0, 0, int(params.q_length * rows_per_token(params))}, STOP};
    // A block whose frozen maximum failed is posted again. Until every slot has come back clean, one may yet.
    if (MAY_FAIL && shared_load_word(queue.failure_flag())) {
      shared_store_word(queue.failure_flag(), 0);
      item = {queue.read().block, COMPUTE_EXACTLY};
    } else if (scheduler.next(params, item.block)) {
      item.order = COMPUTE;
    } else if (MAY_FAIL && pauses < QUEUE_SLOTS - 1) {
      item.order = PAUSE;
    }
    pauses = item.order == PAUSE ? pauses + 1 : 0;
@if layout.trusts_workspace then
    if (item.order == STOP) item.block.head = !owns_workspace(params);
@end
    queue.post(item);
    return item;
  }
};

@if layout.packs_heads then
// No box of a tensor map holds these rows, so a whole warp gathers them. Few of them exist.
DEVICE void load_queries(const Params &params, Block block, QRing &q) {
  q.await_free();
  ROLLED for (int down = 0; down < BLOCK_M; down += 16) {
    const u32 to = q.tile() + down * 128;
    if (row_exists(params, block, down)) gather_queries<16, 32>(params, block.down(down), to, lane_index());
    else UNROLL for (int i = 0; i < ${4 * layout.head_chunks}; i++)
      shared_store(to + i / 4 * QRing::CHUNK_GAP + i % 4 * 512 + 16 * lane_index(), {});
  }
  await_copies();
  fence_async_proxy();
  q.publish();
}
@else
DEVICE void load_queries(const Params &params, Block block, QRing &q) {
  const Run from = query_place(params, block);
@  if layout.waits_for_q then
  // Q's buffer is busy until the current block ends. Meanwhile the next can get as far as L2.
  ROLLED for (int down = 0; down < BLOCK_M; down += Q_ROWS)
    UNROLL for (int column = 0; column < ${64 * layout.head_chunks}; column += 64)
      prefetch_box(q_map(params), from.down(down), Q_ROWS, column);
@  end
  ROLLED for (int which = 0; which < Q_RINGS; which++) {
    QRing own = q;
    own.which = which;
    own.load(q_map(params), from.down(which * Q_ROWS));
  }
  q.advance();
}
@end

DEVICE void schedule_blocks(const Params &params) {
  Poster poster;
  QRing q;
  ${layout.packs_heads and "if (lane_index() == 0) " or ""}stamp_workspace(params);
@if layout.packs_heads then
  ROLLED for (WorkQueue posted;; posted.advance()) {
    if (lane_index() == 0) poster.post_next(params);
    warp_sync();
    const WorkItem item = posted.read();
@else
  ROLLED for (;;) {
    const WorkItem item = poster.post_next(params);
@end
    if (item.order == STOP) break;
    if (key_tiles(params, item.block, BLOCK_M).count > 0) load_queries(params, item.block, q);
  }
@if schedule.deal == "dynamic" and not layout.trusts_workspace then
  owns_workspace(params);  // the results are right even if not, but the caller should know
@end
}

constexpr int LEAD = 2;  // tiles' worth of time for the scheduler to find the next block
