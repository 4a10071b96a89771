@local parts = {
@  "forward/preamble.cu", "pipeline/ampere/tiles.cu", "forward/writer.cu", "forward/epilogue.cu",
@  "forward/ampere/products.cu", "forward/ampere/loader.cu", "forward/ampere/warp.cu",
@}
${include_all(parts)}

DEVICE void compute_block(const Params &params, Block block) {
  const int warp_row = warp_uniform(thread_index() / 32 * WARP_ROWS);
@if key.cache then
  if (mistake_of(block)) {
    ROLLED for (int down = 0; down < WARP_ROWS; down += 16) store_mistaken_rows(params, block.down(warp_row + down));
    return;
  }
@end
  ROLLED for (bool exactly = false;; exactly = true) {
    const bool trusted = Warp(params, block, warp_row).run(exactly);
    if (!MAY_FAIL || exactly || !warp_uniform(cta_any(!trusted))) return;
  }
}

KERNEL(THREADS, ${schedule.ctas}) void ${symbol}(ARGUMENT(Params) params) {
@if layout.trusts_workspace then
  if (thread_index() == 0) stamp_workspace(params);
  if (cta_any(thread_index() == 0 && !params.is_first_launch && !owns_workspace(params)))
    return spoil_results(params, thread_index(), THREADS);
@end
  Block block;
@if layout.plans then
  ROLLED for (Scheduler scheduler; scheduler.next(params, block); cta_sync())
    compute_block(params, warp_uniform(block));
@else
  if (Scheduler().next(params, block)) compute_block(params, warp_uniform(block));
@end
}
