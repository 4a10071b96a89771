// ---- Queries: a warpgroup adds each visit's dQ to the block's sums, straight from its registers ----

// A product of 64 rows uses the first 16 lanes of each quarter.
constexpr int FRAGMENTS = BLOCK_M / 64;

template <int FIRST> DEVICE void send_round(QueryCells &cells, int quarter, QuerySums sums, bool is_first) {
  constexpr int COLUMNS = QuerySums::PADDED - FIRST < ROUND_COLUMNS ? QuerySums::PADDED - FIRST : ROUND_COLUMNS;
  cells.await_product();
  ROLLED for (int fragment = 0; fragment < FRAGMENTS; fragment++) {
    const auto d_q = load_cells<COLUMNS>(32 * quarter + 16 * fragment, cells.COLUMN);
    if (fragment == FRAGMENTS - 1) cells.give_back();
    const int row = 16 * (FRAGMENTS * quarter + fragment);
    UNROLL for (int column = 0; column < COLUMNS; column += 16)
      UNROLL for (int r = 0; r < Mma::ROWS; r++) {
        const u64 to = sums.four_at(row, FIRST + column / 64 * 64, column % 64, r);
        if (is_first) store_four(sums.has(row, r), to, four_of(d_q, column, r));
        else if (sums.has(row, 0)) add_four(to, four_of(d_q, column, r));
      }
  }
  if constexpr (FIRST + COLUMNS < QuerySums::PADDED) send_round<FIRST + COLUMNS>(cells, quarter, sums, is_first);
}

// In order, the first tile that visits a block stores its share, and each later one waits for the one before.
DEVICE void send_query_gradients(const Params &params, int quarter) {
  QueryCells cells;
  KeyTile tile;
  ROLLED for (WorkQueue queue; queue.take(tile);)
    ROLLED for (Visits visits(params, tile); visits.next(params);) {
      const u64 counter = slot_of(params, visits.rows) + RANKS + 4 * quarter;
      if (IN_ORDER) await_rank(params, counter, visits.rank(params)), warp_sync();
      send_round<0>(cells, quarter, query_sums(params, visits.rows), IN_ORDER && visits.rank(params) == 0);
      warp_sync();
      if (IN_ORDER && lane_index() == 0) global_count_up(counter);
    }
}
