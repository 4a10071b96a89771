@local packs, own = layout.packs_heads, "forward/hopper/"
@local parts = {
@  "forward/preamble.cu", "pipeline/hopper/maps.cu", packs and "pipeline/copies.cu",
@  packs and "forward/writer.cu" or own .. "writer.cu", "forward/epilogue.cu", own .. "pipeline.cu",
@  own .. "poster.cu", own .. "loader.cu", layout.has_e4m3 and own .. "reformat.cu", own .. "products.cu",
@  own .. "promotion.cu", own .. "turns.cu", own .. "consumer.cu",
@}
${include_all(parts)}

// ---- Entry points ----

// Persistent: one CTA for each SM. Warpgroup 0 produces, the others consume.
KERNEL(THREADS, 1) void ${symbol}(ARGUMENT(Params) params) {
  const int warp = warp_uniform(thread_index() / 32);
  if (thread_index() == 32) {
@for _, name in ipairs(layout.mapped) do
    prefetch_tensor_map(params.${name}_map);
@end
  }
  init_shared_memory();
  await_previous_kernel();
  let_next_kernel_start();

  if (warp < 4${layout.reformatters == 4 and " || warp >= FIRST_REFORMATTER" or ""}) {
@if layout.split.producer then
    shrink_registers<${layout.split.producer}>();
@end
    // Branches that never meet again let ptxas use uniform registers, and keep nothing for later.
@if layout.has_e4m3 then
    if (warp >= FIRST_REFORMATTER) return reformat_tiles(params, warp - FIRST_REFORMATTER);
@end
@if layout.first_reformatter == 1 then
    // These two share a warp, and leave three to reformat.
    if (thread_index() == 0) return schedule_blocks(params);
    if (thread_index() == 1) return load_keys_and_values(params);
@else
    if (warp == 0) return ${packs and "schedule_blocks(params)" or "elect_one() ? schedule_blocks(params) : void()"};
@  if key.paged then
    if (warp <= 2) return load_pages(params, warp == 1);
@  else
    if (warp == 1 && elect_one()) return load_keys_and_values(params);
@  end
@end
  } else {
@if layout.split.producer then
    grow_registers<${layout.split.consumer}>();
@end
@if layout.trusts_workspace then
    if (!Consumer(params, warp - 4).run())
      tma_await_stores(), warp_sync(), spoil_results(params, thread_index() - 128, 32 * CONSUMER_WARPS);
@else
    Consumer(params, warp - 4).run();
@end
    tma_await_buffers();
  }
}
