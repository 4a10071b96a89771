// ---- Tensor memory: 128 lanes of 512 columns. A warp reaches the 32 lanes of its own quarter ----

DEVICE u32 tensor_address(int lane, u32 column) { return lane << 16 | column; }

// The next user of some cells may be another warp, or an MMA. Barriers alone do not order those.
DEVICE void await_cells(u32 barrier, u32 parity) {
  mbarrier_wait(barrier, parity);
  tensor_fence_after_sync();
}

DEVICE void pass_cells_on(u32 barrier, u32 arrivals = 1) {
  tensor_fence_before_sync();
  warp_sync();
  mbarrier_arrive_if(lane_index() < arrivals, barrier);
}

// Every thread calls it.
DEVICE void open_tensor_memory(bool allocates) {
  if (allocates) tensor_allocate(shared_base() + ${layout.at.allocation});
  fence_async_proxy(), tensor_fence_before_sync();
  cta_sync();
  tensor_fence_after_sync();
}

// The threads that use it last call this.
DEVICE void close_tensor_memory(bool allocated, u32 threads) {
  tensor_fence_before_sync();
  barrier_sync(1, threads);
  tensor_fence_after_sync();
  if (allocated) tensor_free();
}
