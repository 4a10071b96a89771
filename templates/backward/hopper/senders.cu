// ---- Senders: they add pieces of dQ to a block's sums, by bulk copies ----

DEVICE void send_pieces(PieceRing pieces, QuerySums sums, bool is_first) {
  ROLLED for (int index = 0; index < PIECES; index++, pieces.advance()) {
    const int row = index / PIECES_ACROSS * 64, column = index % PIECES_ACROSS * PIECE_COLUMNS;
    const int bytes = 4 * min(sums.rows - row, 64) * sums.width(column);
    pieces.await_full();
    if (bytes > 0 && is_first) bulk_store(sums.at(row, column), piece_buffer(pieces), bytes);
    if (bytes > 0 && !is_first) bulk_add(sums.at(row, column), piece_buffer(pieces), bytes);
    tma_await_buffers();
    mbarrier_arrive_if(true, pieces.free());
  }
}

// The first tile that visits a block stores its share, so no sum needs zeroing, and the others wait for that. Each
// tile counts itself, which tells the kernel after when the block is whole.
// Waiting for the tile before and admitting the next are both slow, so several warps send. A baton goes round them.
DEVICE void send_query_gradients(const Params &params, int sender) {
  BatonRing baton;
  PieceRing pieces;
  KeyTile tile;
  mbarrier_arrive_if(sender == 0 && lane_index() == 0, baton.full());
  ROLLED for (WorkQueue queue; queue.take(tile);)
    ROLLED for (Visits visits(params, tile); visits.next(params);) {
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
