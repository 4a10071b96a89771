DEVICE void wgmma_fence() { asm volatile("wgmma.fence.sync.aligned;" ::: "memory"); }

DEVICE void wgmma_commit() { asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory"); }

template <int STILL_RUNNING>
DEVICE void wgmma_wait() { asm volatile("wgmma.wait_group.sync.aligned %0;" ::"n"(STILL_RUNNING) : "memory"); }

@for _, fresh in ipairs({ false, true }) do
// ${fresh and "d = a b, with the old d dead." or "d = a b + (accumulate ? d : 0), 64 x N x 16. An operand in shared memory is a descriptor."}
template <Format, int N, Major B, class A>
DEVICE void wgmma${fresh and "_fresh" or ""}(float *d, A a, u64 b${fresh and "" or ", bool accumulate"});
@  for _, shape in ipairs(ptx.shapes) do
@    if fresh == (shape.fresh == true) then
@      local count, in_registers = shape.columns // 2, shape.a == "registers"
@      local b = count + (in_registers and 4 or 1)
@      local a = in_registers and ("{%%%d, %%%d, %%%d, %%%d}"):format(count, count + 1, count + 2, count + 3) or "%" .. count
@      local element = shape.format == "fp16" and "f16" or shape.format
template <>
DEVICE void ${ptx.wgmma_name(shape)}(float *d, ${in_registers and "const u32 *" or "u64 "}a, u64 b${fresh and "" or ", bool accumulate"}) {
  asm volatile(
      "{ .reg .pred p; setp.ne.u32 p, %${b + 1}, 0; wgmma.mma_async.sync.aligned.m64n${shape.columns}k16.f32.${element}.${element} {"
      "${ptx.operands("%%%d", count, 18, '"\n"')}},"
      "${a}, %${b}, p, 1, 1, ${in_registers and "" or "0, "}${shape.b == "N_MAJOR" and 1 or 0}; }"
      : ${ptx.operands(fresh and '"=f"(d[%d])' or '"+f"(d[%d])', count, 8, "\n  ")}
      : ${in_registers and ptx.operands('"r"(a[%d])', 4, 4, "") or '"l"(a)'}, "l"(b), "r"(${fresh and "0" or "(u32)accumulate"}));
}
@    end
@  end

@end
