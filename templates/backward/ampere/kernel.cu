@local parts = {
@  "backward/preamble.cu", "pipeline/ampere/tiles.cu", "backward/ampere/products.cu", "backward/ampere/warp.cu",
@}
${include_all(parts)}

KERNEL(THREADS, ${schedule.ctas}) void ${symbol}(ARGUMENT(Params) params) {
  KeyTile tile;
  if (!Scheduler().next(params, tile)) return;
  tile.sequence = warp_uniform(tile.sequence), tile.first_key = warp_uniform(tile.first_key);
@for _, field in ipairs(layout.part_fields) do
  tile.part.${field} = warp_uniform(tile.part.${field});
@end
  if (!has_nothing_to_do(params, tile)) Warp(params, warp_uniform(thread_index() / 32)).run(tile);
}
