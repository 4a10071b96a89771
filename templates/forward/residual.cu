// ---- The residuals of a warp's rows. A row's four lanes trade theirs, so that each stores eight neighbours ----

DEVICE u32 trade(u32 word, int lanes) { return float_to_bits(shuffle_xor(bits_to_float(word), lanes)); }

// Each word has two pairs of a lane's bytes. A lane gets the pair of its own number from each of the four.
DEVICE u64 transposed_pairs(u32 first, u32 second) {
  const bool upper = lane_index() & 2, odd = lane_index() & 1;
  const u32 own = upper ? second : first, traded = trade(upper ? first : second, 2);
  const u32 lower_halves = upper ? 0x1054 : 0x5410, upper_halves = lower_halves + 0x2222;
  const u32 kept = pick_bytes(own, traded, odd ? upper_halves : lower_halves);
  const u32 got = trade(pick_bytes(own, traded, odd ? lower_halves : upper_halves), 1);
  const u32 order = odd ? 0x1054 : 0x5410;
  return pick_bytes(kept, got, order) | u64(pick_bytes(kept, got, order + 0x2222)) << 32;
}

template <class Sums> DEVICE void store_residuals(const Params &params, Block rows, const Sums &output, PerRow factor) {
  pin(factor.at);  // or the products would be shared with the output, and spill
  UNROLL for (int r = 0; r < PerRow::SIZE; r++) {
    const int lane_column = 4 * Output::lane_column();
    const u64 to = residual_address(params, query_place(params, query_at(params, rows, Output::lane_row(r))), 0) +
                   first_column_of(rows) + lane_column;
    UNROLL for (int column = 0; column < BLOCK_COLUMNS; column += 32) {
      const u64 eight = transposed_pairs(residuals_of(four_of(output, column, r, factor.at[r])),
                                         residuals_of(four_of(output, column + 16, r, factor.at[r])));
      const bool has_column = column + 32 <= BLOCK_COLUMNS || column + lane_column < BLOCK_COLUMNS;
      global_store_eight_if(row_exists(params, rows, Output::lane_row(r)) && has_column, to + column, eight);
    }
  }
}
