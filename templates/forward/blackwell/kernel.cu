@local own, hopper = "forward/blackwell/", "forward/hopper/"
@local parts = {
@  "forward/preamble.cu", "pipeline/hopper/maps.cu", layout.packs_heads and "pipeline/copies.cu", own .. "writer.cu",
@  "forward/epilogue.cu", own .. "pipeline.cu", hopper .. "poster.cu", hopper .. "loader.cu", own .. "issuer.cu",
@  own .. "softmax.cu", own .. "correction.cu",
@}
${include_all(parts)}

// ---- Entry points ----

// Persistent: one CTA for each SM. Warpgroup 0 loads and issues, 1 corrects, and the others do the softmax.
KERNEL(THREADS, 1) void ${symbol}(ARGUMENT(Params) params) {
  const int warp = warp_uniform(thread_index() / 32);
  if (thread_index() == 32) {
@for _, name in ipairs(layout.mapped) do
    prefetch_tensor_map(params.${name}_map);
@end
  }
  init_shared_memory();
  open_tensor_memory(warp == 4);
  await_previous_kernel();
  let_next_kernel_start();

  if (warp < 4) {
    shrink_registers<${layout.registers_of.producer}>();
    if (warp == 0) return ${layout.packs_heads and "schedule_blocks(params)" or "elect_one() ? schedule_blocks(params) : void()"};
    if (warp == 3) return Issuer(params).run();
@if key.paged then
    load_pages(params, warp == 1);
@else
    if (warp == 1 && elect_one()) load_keys_and_values(params);
@end
  } else if (warp < 8) {
    shrink_registers<${layout.registers_of.correction}>();
    [[maybe_unused]] const bool has_workspace = Corrector(params, warp_uniform(thread_index() / 32 % 4)).run();
    close_tensor_memory(thread_index() / 32 == 4, 128);
@if layout.trusts_workspace then
    if (!has_workspace) spoil_results(params, thread_index() - 128, 128);
@end
  } else {
    grow_registers<${layout.registers_of.softmax}>();
    SoftmaxWarp(params, warp_uniform(thread_index() / 128 - 2), warp_uniform(thread_index() / 32 % 4)).run();
  }
}
