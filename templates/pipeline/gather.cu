// Copies ROWS rows of packed queries into chunks of shared memory, with COPIERS threads. Absent rows become zero.
template <int ROWS, int COPIERS> DEVICE void gather_queries(const Params &params, Block rows, u32 to, u32 thread) {
  constexpr int COLUMNS = HEAD_DIM${key.e4m3 and " / 2" or ""};  // of two bytes
  constexpr int PADDED_COLUMNS = (COLUMNS + 15) / 16 * 16;
  static_assert(ROWS % (COPIERS / 8) == 0);
  UNROLL for (int down = 0; down < ROWS; down += COPIERS / 8) {
    const u32 row = down + thread / 8;
    const u64 from = query_address(params, params.q, rows, row);
@if key.qv then
    const u64 first_part = query_address(params, params.qv, rows, row);
@end
    UNROLL for (int first = 0; first < PADDED_COLUMNS; first += 64) {
      const int column = first + thread % 8 * 8;
      const u64 origin = ${key.qv and "column < VALUE_DIM ? first_part : from - 2 * VALUE_DIM" or "from"};
      if (column < PADDED_COLUMNS)
        copy_piece(to + first / 64 * BLOCK_M * 128 + swizzled(row, thread % 8), origin + 2 * column,
                   row_exists(params, rows, row) && column < COLUMNS);
    }
  }
}
