${include_all({ "backward/preamble.cu", "backward/rounding.cu" })}

constexpr int CONSUMER_WARPS = BLOCK_N / 16;

${include("pipeline/hopper/maps.cu")}

${include("pipeline/hopper/rings.cu")}

${include("backward/hopper/products.cu")}
@for index, sweep in ipairs(layout.sweeps) do

// ==== ${sweep.title} ====

namespace ${sweep.name} {
@  local of_queries = sweep.d_k and { "queries", "senders" } or {}
@  for _, part in ipairs({ "pipeline", "loader", "keys", table.unpack(of_queries) }) do

${include("backward/hopper/" .. part .. ".cu", { sweep = sweep })}
@  end

// Persistent: one CTA for each SM. The first two warpgroups own the keys, and the last loads.
KERNEL(${sweep.threads}, 1) void ${sweep.entry}(ARGUMENT(Params) params) {
  constexpr int LOADER = ${sweep.threads // 32 - 4};
  const int warp = warp_uniform(thread_index() / 32);
  if (thread_index() == 0) init_rings();
  if (thread_index() == 32) {
@  for _, name in ipairs({ "q", "k", "d_out", sweep.d_k and "v" or nil }) do
    prefetch_tensor_map(params.${name}_map);
@  end
  }
  fence_async_proxy();
  cta_sync();
  ${index == 1 and "await_previous_kernel();" or "run_beside_previous_kernel();  // the sweeps share no results"}
  let_next_kernel_start();

  if (warp < CONSUMER_WARPS) {
    grow_registers<${sweep.split.keys}>();
    KeyOwner(params, warp).run();
@  if sweep.d_k then
  } else if (warp < LOADER) {
    shrink_registers<${sweep.split.queries}>();
    compute_query_gradients(params, warp - CONSUMER_WARPS);
@  end
  } else {
    shrink_registers<${sweep.split.loader}>();
    if (warp == LOADER) load_tiles(params, ${index - 1});
@  if sweep.d_k then
    else send_query_gradients(params, warp - LOADER - 1);
@  else
    await_previous_kernel();  // so that whoever waits for this sweep waits for both
@  end
  }
}

}  // namespace ${sweep.name}
@end
