// ---- Queries: a warpgroup turns each visit's dS into pieces of dQ, and senders add those to the block's sums ----

constexpr int PIECES = BLOCK_M / 64 * PIECES_ACROSS;

DEVICE u32 piece_buffer(const PieceRing &pieces) {
  return shared_base() + ${sweep.at.pieces} + pieces.stage * 64 * 4 * QuerySums::WIDEST;
}

// As it will lie among the sums.
DEVICE void stage_piece(u32 buffer, int warp, int width, const Piece &piece) {
  UNROLL for (int column = 0; column < PIECE_COLUMNS; column += 16)
    UNROLL for (int r = 0; r < Mma::ROWS; r++)
      if (column < width)
        shared_store(buffer + offset_of_four(width, 8 * warp + 4 * r + lane_index() / 8, column),
                     bits_of(four_of(piece, column, r)));
}

DEVICE void compute_query_gradients(const Params &params, int warp) {
  KRing k;
  GradientRing d_s;
  PieceRing pieces;
  KeyTile tile;
  ROLLED for (WorkQueue queue; queue.take(tile);) {
    Visits visits(params, tile);
    ROLLED for (bool more = visits.next(params); more;) {
      more = visits.next(params);
      k.await_full(), d_s.await_full();
      ROLLED for (int index = 0; index < PIECES; index++) {
        Piece piece;
        issue_piece(piece, d_s.tile() + index / PIECES_ACROSS * GradientRing::CHUNK_GAP,
                    k.tile() + index % PIECES_ACROSS * KRing::CHUNK_GAP);
        pieces.await_free();
        wgmma_wait<0>();
        pin(piece.at);
        if (index == PIECES - 1) {
          d_s.release();
          if (!more) k.release();
        }
        stage_piece(piece_buffer(pieces), warp, QuerySums::width(index % PIECES_ACROSS * PIECE_COLUMNS), piece);
        fence_async_proxy();
        pieces.publish();
      }
    }
  }
}
