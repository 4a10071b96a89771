@local parts = {
@  "backward/preamble.cu", "pipeline/ampere/tiles.cu", "backward/ampere/products.cu", "backward/ampere/warp.cu",
@}
${include_all(parts)}

KERNEL(THREADS, ${schedule.ctas}) void ${symbol}(ARGUMENT(Params) params) {
  KeyTile tile;
  if (!Scheduler().next(params, tile)) return;
  Warp(params, warp_uniform(thread_index() / 32)).run({warp_uniform(tile.sequence), warp_uniform(tile.first_key)});
}
