// ---- Output: the sum of P V so far ----

@if layout.sum_column then
constexpr int SUM_COLUMN = ${layout.sum_column};  // the eight columns from here on each hold the row sum
constexpr u32 ONES = ${({ fp16 = "0x3c003c00", bf16 = "0x3f803f80", e4m3 = "0x38383838" })[layout.operand_format]};

@end
@if layout.by_rows then
${include("forward/blackwell/output.cu")}
@else
struct Output : Fragment<${layout.output_columns}> {
  static constexpr int VALUES = Fragment<BLOCK_COLUMNS>::SIZE;  // those before any row sum
  float unit = 1.f;  // what they have yet to be multiplied by

  DEVICE void decay(Decay decay) {
    if (decay.needed) Share::scale(*this, decay);
  }
  DEVICE void scale_values(float factor) { UNROLL for (int i = 0; i < VALUES; i++) at[i] *= factor; }
  DEVICE float product_with_ones(int r) const {
    return ${layout.sum_column and "at[index_of(r, SUM_COLUMN)]" or "0.f"};
  }
};
@end
@if layout.at.staging and not layout.by_rows then

DEVICE u32 output_staging(Block rows) {
  return shared_base() + ${layout.at.staging} + (u32)rows.row % BLOCK_M * ${layout.staging_pitch};
}
@end
