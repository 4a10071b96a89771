@local own, hopper = "forward/latent/", "forward/hopper/"
@local parts = {
@  "forward/preamble.cu", "pipeline/hopper/maps.cu", "pipeline/copies.cu", own .. "writer.cu", "forward/epilogue.cu",
@  own .. "pipeline.cu", hopper .. "poster.cu", own .. "loader.cu", hopper .. "products.cu", own .. "consumer.cu",
@}
${include_all(parts)}

// ---- Entry points ----

// Persistent: one CTA for each SM. Warpgroup 0 produces, and the other two have half of the output's columns each.
KERNEL(THREADS, 1) void ${symbol}(ARGUMENT(Params) params) {
  const int warp = warp_uniform(thread_index() / 32);
  if (thread_index() == 32) prefetch_tensor_map(params.k_map);
  init_shared_memory();
  await_previous_kernel();
  let_next_kernel_start();

  if (warp < 4) {
    shrink_registers<${layout.split.producer}>();
    if (warp == 0) return schedule_blocks(params);
    if (warp == 1) return load_tiles(params);
@if key.e4m3_kv then
    return widen_tiles(params, warp - 2);
@end
  } else {
    grow_registers<${layout.split.consumer}>();
    const bool has_workspace = warp < 8 ? Consumer<0>(params, warp - 4).run() : Consumer<1>(params, warp - 8).run();
    if (!has_workspace) warp_sync(), spoil_results(params, thread_index() - 128, 32 * CONSUMER_WARPS);
  }
}
