${include("tile/writer.cu")}

struct OutputRows {
  const Params &params;
  const Block rows;

  DEVICE u32 buffer() const { return output_staging(rows); }
  DEVICE bool has(int row, int column) const { return row_exists(params, rows, row) && column < BLOCK_COLUMNS; }
  DEVICE u64 address(int row, int column) const {
    return query_address(params, params.out, rows, row) + 2 * (first_column_of(rows) + column);
  }
};
using Writer = StagedWriter<OutputRows>;
