@local operands = require("softmax.operands")
@local scaling, row_sum = operands.scaling(), operands.row_sum()
@local function b_operand(assignment, constant)
@  local first, second = table.unpack(assignment.lanes)
@  return ("constant_in(0x%08x, %s), constant_in(0x%08x, %s)"):format(first, constant, second, constant)
@end
// Softmax arithmetic on TF32 MMAs, as in FlashAttention-T. They cut each value to 10 mantissa bits, and turn a whole
// fragment to NaN if it holds an infinity.

DEVICE float constant_in(u32 lanes, float constant) { return lanes >> lane_index() & 1 ? constant : 0.f; }

// x = factor x + the addend of its row, for one fragment.
DEVICE void tensor_multiply_add(float *x, float factor, float upper_addend, float lower_addend) {
  const float rounded = bits_to_float(float_to_bits(factor) + 0x1000);  // so that the cut rounds to nearest
@local addends, results = {}, {}
@for result, register in ipairs(scaling.source) do
@  addends[result] = register < 2 and "upper_addend" or "lower_addend"
@  results[result] = ("x[%d] = d[%d]"):format(register, result - 1)
@end
  float d[4] = {${table.concat(addends, ", ")}};
  mma_tf32(d, x, ${b_operand(scaling, "rounded")});
  ${table.concat(results, ", ")};
}

// Two rows' sums across the quad, each in two parts.
struct TensorSum {
  float parts[4];

  static DEVICE constexpr int row_in(int part) { return "${table.concat(row_sum.source)}"[part] - '0'; }
  DEVICE void add(const float *x) { mma_tf32(parts, x, ${b_operand(row_sum, "1.f")}); }
  DEVICE void scale(PerRow factor) { UNROLL for (int i = 0; i < 4; i++) parts[i] *= factor.at[row_in(i)]; }
  DEVICE float total(int row) const {
    float sum = 0.f;
    UNROLL for (int i = 0; i < 4; i++) sum += row_in(i) == row ? parts[i] : 0.f;
    return sum;
  }
};
