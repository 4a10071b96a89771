// ---- Senders: they add pieces of dQ to a block's sums, by bulk copies ----

DEVICE void send_pieces(PieceRing pieces, QuerySums sums, bool is_first) {
  ROLLED for (int index = 0; index < PIECES; index++, pieces.advance()) {
    const int column = column_of_piece(index);
    pieces.await_full();
    UNROLL for (int warp = 0; warp < 4; warp++) {
      const int row = row_of_piece(index) + 16 * warp, bytes = 4 * min(sums.rows - row, 16) * sums.width(column);
      if (bytes <= 0) break;
      if (is_first) bulk_store(sums.at(row, column), piece_buffer(pieces, warp), bytes);
      else bulk_add(sums.at(row, column), piece_buffer(pieces, warp), bytes);
    }
    tma_await_buffers();
    mbarrier_arrive_if(true, pieces.free());
  }
}

// The first tile that visits a block stores its share, so no sum needs zeroing, and the others wait for that.
// Waiting for the tile before and admitting the next are both slow, so several warps send. A baton goes round them.
DEVICE void send_query_gradients(const Params &params, int sender) {
  BatonRing baton;
  PieceRing pieces;
  KeyTile tile;
  mbarrier_arrive_if(sender == 0 && lane_index() == 0, baton.full());
  ROLLED for (WorkQueue queue; queue.take(tile);)
    ROLLED for (Visits visits(params, tile); visits.next(params);) {
      if (visits.is_last(params)) continue;
      BatonRing next = baton;
      next.advance();
      if (baton.stage == sender && elect_one()) {
        const u64 slot = slot_of(params, visits.rows);
        const QuerySums sums = query_sums(params, visits.rows);
        const u32 rank = visits.rank(params);
        if (rank > 0) await_rank(params, slot + RANKS, IN_ORDER ? rank : 1);
        baton.await_full();
        send_pieces(pieces, sums, rank == 0);
        mbarrier_arrive_if(true, next.full());
        tma_await_stores(), global_count_up(slot + RANKS);
      }
      warp_sync();
      baton = next;
      UNROLL for (int i = 0; i < PIECES; i++) pieces.advance();
    }
}
