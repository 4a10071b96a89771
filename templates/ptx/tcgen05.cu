@if ptx.tensor_memory then
// By one whole warp. It takes all 512 columns, whose address can then only be 0, and writes that to `slot`.
DEVICE void tensor_allocate(u32 slot) {
  asm volatile("tcgen05.alloc.cta_group::1.sync.aligned.shared::cta.b32 [%0], 512;"
               "tcgen05.relinquish_alloc_permit.cta_group::1.sync.aligned;" ::"r"(slot) : "memory");
}

DEVICE void tensor_free() { asm volatile("tcgen05.dealloc.cta_group::1.sync.aligned.b32 %0, 512;" ::"r"(0) : "memory"); }

DEVICE void tensor_fence_before_sync() { asm volatile("tcgen05.fence::before_thread_sync;" ::: "memory"); }

DEVICE void tensor_fence_after_sync() { asm volatile("tcgen05.fence::after_thread_sync;" ::: "memory"); }

DEVICE void tensor_await_loads() { asm volatile("tcgen05.wait::ld.sync.aligned;" ::: "memory"); }

DEVICE void tensor_await_stores() { asm volatile("tcgen05.wait::st.sync.aligned;" ::: "memory"); }

// Arrives at the barrier once all of this thread's earlier MMAs are done.
DEVICE void tensor_commit(u32 barrier) {
  asm volatile("tcgen05.commit.cta_group::1.mbarrier::arrive::one.shared::cluster.b64 [%0];" ::"r"(barrier) : "memory");
}

// d = a b + (accumulate ? d : 0), by one thread. An operand is a descriptor, or an address in tensor memory.
@  for _, a in ipairs({ { "u64", "%1", "l" }, { "u32", "[%1]", "r" } }) do
template <Format FORMAT>
DEVICE void tensor_mma(u32 d, ${a[1]} a, u64 b, u32 instruction, bool accumulate) {
@    for _, kind in ipairs({ "f8f6f4", "f16" }) do
  ${kind == "f16" and "else" or "if constexpr (FORMAT == E4M3)"}
    asm volatile("{ .reg .pred p; setp.ne.u32 p, %4, 0; tcgen05.mma.cta_group::1.kind::${kind} [%0], ${a[2]}, %2, %3, p; }"
                 ::"r"(d), "${a[3]}"(a), "l"(b), "r"(instruction), "r"((u32)accumulate) : "memory");
@    end
}
@  end
@  -- `each` is the registers that a thread has of one repetition of the shape.
@  for _, move in ipairs({
@    { "load_rows", shape = "32x32b", each = 1, "float", about = "A thread has a lane, and COUNT of its columns." },
@    { "store_rows", shape = "32x32b", each = 1, "float", "u32" },
@    { "load_fragment", shape = "16x256b", each = 4, "float", about = "16 lanes, as mma.sync holds its sums." },
@    { "store_fragment", shape = "16x256b", each = 4, "float" },
@    { "store_operands", shape = "16x128b", each = 2, "u32", about = "16 lanes, as mma.sync holds its A." },
@  }) do
@    local loads = move[1]:find("load")
@    local most = loads and 32 or 16 -- a store's registers must be neighbours, and fewer leave ptxas more room

@    if move.about then
// ${move.about}
@    end
@    for _, type in ipairs({ table.unpack(move, 2) }) do
template <int COUNT>
DEVICE void tensor_${move[1]}(u32 address, ${loads and "" or "const "}${type} *values) {
  static_assert(COUNT % 8 == 0);
  constexpr int DONE = COUNT < ${most} ? 8 : ${most};
@      for _, count in ipairs({ 8, most }) do
@        local registers = ("{%s}"):format(ptx.operands("%%%d", count, 16, '"\n"'))
@        local bound = ('"%s%s"(values[%%d])'):format(loads and "=" or "", type == "u32" and "r" or "f")
  ${count == 8 and "if constexpr (DONE == 8)" or "else"}
    asm volatile("tcgen05.${loads and "ld" or "st"}.sync.aligned.${move.shape}.x${count // move.each}.b32 "
@        if loads then
                 "${registers}, [%${count}];"
                 : ${ptx.operands(bound, count, 6, "\n  ")} : "r"(address) : "memory");
@        else
                 "[%${count}], ${registers};"
                 ::${ptx.operands(bound, count, 6, "\n  ")}, "r"(address) : "memory");
@        end
@      end
  if constexpr (COUNT > DONE) tensor_${move[1]}<COUNT - DONE>(address + DONE${move.each > 1 and " * 2" or ""}, values + DONE);
}
@    end
@  end

// One instruction for two numbers.
DEVICE Pair fma_pairs(Pair a, Pair b, Pair c) {
  asm("{ .reg .b64 a, b, c; mov.b64 a, {%0, %1}; mov.b64 b, {%2, %3}; mov.b64 c, {%4, %5};"
      "fma.rn.f32x2 a, a, b, c; mov.b64 {%0, %1}, a; }"
      : "+f"(a.low), "+f"(a.high) : "f"(b.low), "f"(b.high), "f"(c.low), "f"(c.high));
  return a;
}
@end
