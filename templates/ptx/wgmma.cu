DEVICE void wgmma_fence() { asm volatile("wgmma.fence.sync.aligned;" ::: "memory"); }

DEVICE void wgmma_commit() { asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory"); }

template <int STILL_RUNNING>
DEVICE void wgmma_wait() { asm volatile("wgmma.wait_group.sync.aligned %0;" ::"n"(STILL_RUNNING) : "memory"); }

@for _, fresh in ipairs({ false, true }) do
@  local last_parameter = fresh and "" or ", bool accumulate"
@  if fresh then
// d = a b, with the old d dead.
@  else
// d = a b + (accumulate ? d : 0), 64 x N x 16 (32 in e4m3). An operand in shared memory is a descriptor.
@  end
template <Format, int N, Major B, class A>
DEVICE void wgmma${fresh and "_fresh" or ""}(float *d, A a, u64 b${last_parameter});
@  for _, shape in ipairs(ptx.shapes) do
@    if fresh == (shape.fresh == true) then
@      local count, element = shape.columns // 2, shape.format == "fp16" and "f16" or shape.format
@      local narrow = element == "e4m3" -- which is always K-major
@      local a = { type = "u64 ", inputs = '"l"(a)', slots = "%" .. count, count = 1, major = "0, " }
@      if shape.a == "transposed" then
@        a.type, a.inputs, a.major = "MMajor ", '"l"(a.descriptor)', "1, "
@      elseif shape.a == "registers" then
@        a = { type = "const u32 *", inputs = ptx.operands('"r"(a[%d])', 4, 4, ""), count = 4, major = "" }
@        a.slots = ("{%%%d, %%%d, %%%d, %%%d}"):format(count, count + 1, count + 2, count + 3)
@      end
@      local majors = narrow and "" or ", " .. a.major .. (shape.b == "N_MAJOR" and 1 or 0)
template <>
DEVICE void ${ptx.wgmma_name(shape)}(float *d, ${a.type}a, u64 b${last_parameter}) {
  asm volatile(
      "{ .reg .pred p; setp.ne.u32 p, %${count + a.count + 1}, 0;"
      "wgmma.mma_async.sync.aligned.m64n${shape.columns}k${narrow and 32 or 16}.f32.${element}.${element} {"
      "${ptx.operands("%%%d", count, 18, '"\n"')}},"
      "${a.slots}, %${count + a.count}, p, 1, 1${majors}; }"
      : ${ptx.operands(fresh and '"=f"(d[%d])' or '"+f"(d[%d])', count, 8, "\n  ")}
      : ${a.inputs}, "l"(b), "r"(${fresh and "0" or "(u32)accumulate"}));
}
@    end
@  end

@end
