@local function shape(k, a_type, operands)
@  local instruction = ("mma.sync.aligned.m16n8k%d.row.col.f32.%s.%s.f32"):format(k, a_type, a_type)
@  return ('"%s {%%0, %%1, %%2, %%3}, %s, {%%0, %%1, %%2, %%3};"'):format(instruction, operands)
@end
@local d = ptx.operands('"+f"(d[%d])', 4, 4, "")
@for _, mma in ipairs({
@  { name = "mma", k = 16, b = "u32 b0, u32 b1", operands = "{%4, %5, %6, %7}, {%8, %9}", inputs = '"r"(b0), "r"(b1)' },
@  { name = "mma_shallow", k = 8, b = "u32 b", operands = "{%4, %5}, {%6}", inputs = '"r"(b)' },
@}) do
// d += a b, 16 x 8 x ${mma.k}.
template <Format FORMAT>
DEVICE void ${mma.name}(float *d, const u32 *a, ${mma.b}) {
@  for _, element in ipairs({ "bf16", "f16" }) do
  ${element == "bf16" and "if constexpr (FORMAT == BF16)" or "else"}
    asm(${shape(mma.k, element, mma.operands)}
        : ${d} : ${ptx.operands('"r"(a[%d])', mma.k // 4, 4, "")}, ${mma.inputs});
@  end
}

@end
// d += a b, 16 x 8 x 8. The low 13 bits of a and b are ignored.
DEVICE void mma_tf32(float *d, const float *a, float b0, float b1) {
  asm(${shape(8, "tf32", "{%4, %5, %6, %7}, {%8, %9}")}
      : ${d}
      : ${ptx.operands('"r"(__float_as_uint(a[%d]))', 4, 2, "\n  ")},
        "r"(__float_as_uint(b0)), "r"(__float_as_uint(b1)));
}
