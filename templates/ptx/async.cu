DEVICE void mbarrier_init(u32 barrier, u32 arrivals) {
  asm volatile("mbarrier.init.shared::cta.b64 [%0], %1;" ::"r"(barrier), "r"(arrivals) : "memory");
}

DEVICE void mbarrier_arrive_if(bool wanted, u32 barrier) {
  asm volatile("{ .reg .pred p; setp.ne.u32 p, %1, 0; @p mbarrier.arrive.shared::cta.b64 _, [%0]; }"
               ::"r"(barrier), "r"((u32)wanted) : "memory");
}

DEVICE void mbarrier_arrive_expecting(u32 barrier, u32 bytes) {
  asm volatile("mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], %1;" ::"r"(barrier), "r"(bytes) : "memory");
}

DEVICE void mbarrier_wait(u32 barrier, u32 parity) {
  asm volatile("{ .reg .pred done; RETRY: mbarrier.try_wait.parity.shared::cta.b64 done, [%0], %1; @!done bra RETRY; }"
               ::"r"(barrier), "r"(parity) : "memory");
}

// Shows this thread's writes to shared memory to TMA and wgmma.
DEVICE void fence_async_proxy() { asm volatile("fence.proxy.async.shared::cta;" ::: "memory"); }

DEVICE void fence_async_proxy_if(bool wanted) {
  asm volatile("{ .reg .pred p; setp.ne.u32 p, %0, 0; @p fence.proxy.async.shared::cta; }" ::"r"((u32)wanted) : "memory");
}

DEVICE void tma_load(u32 to, u32 barrier, const TensorMap &map, int column, int row, int head, int batch) {
  asm volatile("cp.async.bulk.tensor.4d.shared::cluster.global.mbarrier::complete_tx::bytes"
               " [%0], [%2, {%3, %4, %5, %6}], [%1];"
               ::"r"(to), "r"(barrier), "l"(&map), "r"(column), "r"(row), "r"(head), "r"(batch) : "memory");
}

// For data that is read once: L2 evicts it first.
DEVICE void tma_load_once(u32 to, u32 barrier, const TensorMap &map, int column, int row, int head, int batch) {
  asm volatile("{ .reg .b64 policy; createpolicy.fractional.L2::evict_first.b64 policy;"
               "cp.async.bulk.tensor.4d.shared::cluster.global.mbarrier::complete_tx::bytes.L2::cache_hint"
               " [%0], [%2, {%3, %4, %5, %6}], [%1], policy; }"
               ::"r"(to), "r"(barrier), "l"(&map), "r"(column), "r"(row), "r"(head), "r"(batch) : "memory");
}

// Contiguous bytes, with no tensor map.
DEVICE void bulk_load(u32 to, u32 barrier, u64 from, u32 bytes) {
  asm volatile("cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes [%0], [%2], %3, [%1];"
               ::"r"(to), "r"(barrier), "l"(from), "r"(bytes) : "memory");
}

DEVICE void bulk_store(u64 to, u32 from, u32 bytes) {
  asm volatile("cp.async.bulk.global.shared::cta.bulk_group [%0], [%1], %2; cp.async.bulk.commit_group;"
               ::"l"(to), "r"(from), "r"(bytes) : "memory");
}

// Adds floats.
DEVICE void bulk_add(u64 to, u32 from, u32 bytes) {
  asm volatile("cp.reduce.async.bulk.global.shared::cta.bulk_group.add.f32 [%0], [%1], %2;"
               "cp.async.bulk.commit_group;"
               ::"l"(to), "r"(from), "r"(bytes) : "memory");
}

DEVICE void tma_prefetch(const TensorMap &map, int column, int row, int head, int batch) {
  asm volatile("cp.async.bulk.prefetch.tensor.4d.L2.global [%0, {%1, %2, %3, %4}];"
               ::"l"(&map), "r"(column), "r"(row), "r"(head), "r"(batch) : "memory");
}

DEVICE void prefetch_tensor_map(const TensorMap &map) {
  asm volatile("prefetch.tensormap [%0];" ::"l"(&map) : "memory");
}

DEVICE void tma_store(const TensorMap &map, u32 from, int column, int row, int head, int batch) {
  asm volatile("cp.async.bulk.tensor.4d.global.shared::cta.bulk_group [%0, {%2, %3, %4, %5}], [%1];"
               "cp.async.bulk.commit_group;"
               ::"l"(&map), "r"(from), "r"(column), "r"(row), "r"(head), "r"(batch) : "memory");
}

// Until this thread's stores have read their shared memory.
DEVICE void tma_await_buffers() { asm volatile("cp.async.bulk.wait_group.read 0;" ::: "memory"); }

// Until they are in global memory.
DEVICE void tma_await_stores() { asm volatile("cp.async.bulk.wait_group 0;" ::: "memory"); }

// 16 bytes. Where they do not exist, it reads nothing and writes zeros.
DEVICE void copy_async(u32 to, u64 from, bool exists) {
  asm volatile("cp.async.cg.shared.global.L2::128B [%0], [%1], 16, %2;"
               ::"r"(to), "l"(from), "r"(exists ? 16 : 0) : "memory");
}

// The barrier's current phase also waits for the copies that this thread has begun.
DEVICE void mbarrier_await_copies(u32 barrier) {
  asm volatile("cp.async.mbarrier.arrive.shared::cta.b64 [%0];" ::"r"(barrier) : "memory");
}

// This thread's own.
DEVICE void await_copies() { asm volatile("cp.async.wait_all;" ::: "memory"); }
