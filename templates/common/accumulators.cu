constexpr int BLOCK_COLUMNS = ${layout.value_columns};  // of V and the output, in one block
using Scores = Fragment<BLOCK_N>;
using Weights = Pairs<BLOCK_N>;  // exponentiated scores
using Output = Fragment<${layout.output_columns}>;
@if layout.sum_column then
constexpr int SUM_COLUMN = ${layout.sum_column};  // the eight columns of Output from here on each hold the row sum
constexpr u32 ONES = ${key.dtype == "fp16" and "0x3c003c00" or "0x3f803f80"};  // a pair of them
@end
