@for _, part in ipairs({ "common/fragments", "common/sequences", "common/blocks", "common/mask", "common/softmax",
@                        "hopper/writer", "common/epilogue", "hopper/pipeline", "hopper/producers", "hopper/products",
@                        "common/walk", "hopper/consumer" }) do
${include(part .. ".cu")}

@end
// ---- Entry points ----

@if schedule.deal == "dynamic" or key.ragged then
KERNEL(${layout.prepare_threads}, 1) void flasht_prepare(ARGUMENT(Params) params) {
  let_next_kernel_start();
  await_previous_kernel();
  if (cta_index() == 0 && thread_index() == 0) global_store_word(params.workspace, 0);
@if key.ragged then
  prepare_ragged_batch(params);
@end
}

@end
// Persistent: one CTA for each SM. Warpgroup 0 produces, the others consume.
KERNEL(THREADS, 1) void ${symbol}(ARGUMENT(Params) params) {
  const int warp = warp_uniform(thread_index() / 32);
  if (thread_index() == 32) {
    prefetch_tensor_map(params.q_map), prefetch_tensor_map(params.k_map);
    prefetch_tensor_map(params.v_map), prefetch_tensor_map(params.out_map);
  }
  init_shared_memory();
  await_previous_kernel();
  let_next_kernel_start();

  if (warp < 4) {
@if layout.split.producer then
    shrink_registers<${layout.split.producer}>();
@end
    if (warp == 0 && elect_one()) deal_blocks(params);
    if (warp == 1 && elect_one()) load_keys_and_values(params);
  } else {
@if layout.split.producer then
    grow_registers<${layout.split.consumer}>();
@end
    Consumer(params, warp - 4).run();
    tma_await_buffers();
  }
}
