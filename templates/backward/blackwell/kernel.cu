@local own = "backward/blackwell/"
@local parts = {
@  "backward/preamble.cu", "backward/rounding.cu", "pipeline/hopper/maps.cu", own .. "pipeline.cu",
@  "backward/hopper/loader.cu", own .. "issuer.cu", own .. "keys.cu", own .. "queries.cu",
@}
${include_all(parts)}

// ---- Entry points ----

// Persistent: one CTA for each SM. Two warpgroups own the keys, the third sends dQ, and the last loads and issues.
KERNEL(${layout.threads}, 1) void ${symbol}(ARGUMENT(Params) params) {
  const int warp = warp_uniform(thread_index() / 32);
  if (thread_index() == 0) init_rings();
  if (thread_index() == 32) {
@for _, name in ipairs(layout.mapped) do
    prefetch_tensor_map(params.${name}_map);
@end
  }
  open_tensor_memory(warp == 0);

  if (warp < OWNERS) {
    grow_registers<${layout.registers_of.keys}>();
    KeyOwner(params, warp).run();
    close_tensor_memory(warp == 0, 32 * (OWNERS + 4));
  } else if (warp < OWNERS + 4) {
    shrink_registers<${layout.registers_of.queries}>();
    send_query_gradients(params, warp % 4);
    close_tensor_memory(false, 32 * (OWNERS + 4));
  } else {
    shrink_registers<${layout.registers_of.loader}>();
    if (warp % 4 == 0) load_tiles(params, 0);
    if (warp % 4 == 1) Issuer{params}.run();
  }
}
