// ---- Writer: Q and two tiles fill shared memory, so each lane stores its own pairs ----

struct Writer {
  const Params &params;
  const Block rows;

  DEVICE void begin(int) const {}
  DEVICE void send(int) const {}
  DEVICE void put(int column, Words pairs) const {
    UNROLL for (int r = 0; r < Output::ROWS; r++) {
      const u64 to = query_address(params, params.out, rows, Output::lane_row(r)) +
                     2 * (first_column_of(rows) + column + Output::lane_column());
      if (row_exists(params, rows, Output::lane_row(r)))
        global_store_word(to, pairs.at[r]), global_store_word(to + 16, pairs.at[2 + r]);
    }
  }
};
