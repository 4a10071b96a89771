@local parts = { "common/preamble", "hopper/writer", "common/epilogue", "hopper/pipeline", "hopper/producers",
@                "hopper/products", "common/walk", "hopper/consumer" }
@if layout.packed then
@  parts[2] = "common/writer"
@  table.insert(parts, 2, "common/copies")
@end
@for _, part in ipairs(parts) do
${include(part .. ".cu")}

@end
// ---- Entry points ----

@if schedule.deal == "dynamic" and not key.ragged then
KERNEL(32, 1) void flasht_prepare(ARGUMENT(Params) params) {
  take_turn_in_stream();
  if (cta_index() == 0 && thread_index() == 0) global_store_word(params.workspace, 0);
}

@end
// Persistent: one CTA for each SM. Warpgroup 0 produces, the others consume.
KERNEL(THREADS, 1) void ${symbol}(ARGUMENT(Params) params) {
  const int warp = warp_uniform(thread_index() / 32);
  if (thread_index() == 32) {
@for _, name in ipairs(layout.packed and { "k", "v" } or { "q", "k", "v", "out" }) do
    prefetch_tensor_map(params.${name}_map);
@end
  }
  init_shared_memory();
  await_previous_kernel();
  let_next_kernel_start();

  if (warp < 4) {
@if layout.split.producer then
    shrink_registers<${layout.split.producer}>();
@end
    if (warp == 0 && elect_one()) deal_blocks(params);
@if key.paged then
    if (warp == 1 || warp == 2) load_pages(params, warp == 1);
@else
    if (warp == 1 && elect_one()) load_keys_and_values(params);
@end
  } else {
@if layout.split.producer then
    grow_registers<${layout.split.consumer}>();
@end
    Consumer(params, warp - 4).run();
    tma_await_buffers();
  }
}
