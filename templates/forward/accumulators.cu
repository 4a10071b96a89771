constexpr int BLOCK_COLUMNS = ${layout.value_columns};  // of V and the output, in one block
using Scores = Fragment<BLOCK_N>;
using Weights = Pairs<BLOCK_N${key.e4m3 and " / 2" or ""}>;  // exponentiated scores, rounded
using Output = Fragment<${layout.output_columns}>;
@if layout.sum_column then
constexpr int SUM_COLUMN = ${layout.sum_column};  // the eight columns of Output from here on each hold the row sum
constexpr u32 ONES = ${({ fp16 = "0x3c003c00", bf16 = "0x3f803f80", e4m3 = "0x38383838" })[layout.operand_format]};
@end
