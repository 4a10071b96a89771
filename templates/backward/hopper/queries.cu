// ---- Queries: a warpgroup turns each visit's dS into pieces of dQ. A block's last tile adds the others' sum to its
// own share, and writes the result. The other tiles leave their pieces to the senders ----

constexpr int PIECES = BLOCK_M / 64 * PIECES_ACROSS;

DEVICE u32 piece_buffer(const PieceRing &pieces, int warp) {
  return shared_base() + ${sweep.at.pieces} + (4 * pieces.stage + warp) * ${layout.warp_piece_bytes};
}

DEVICE int row_of_piece(int index) { return index / PIECES_ACROSS * 64; }
DEVICE int column_of_piece(int index) { return index % PIECES_ACROSS * PIECE_COLUMNS; }

struct QueryOwner {
  const Params &params;
  const int warp;
  KRing k;
  GradientRing d_s;
  PieceRing pieces;

  template <bool FRESH> DEVICE void compute(Piece &piece, int index, bool ends_tile) {
    k.await_full(), d_s.await_full();
    issue_piece<FRESH>(piece, d_s.tile() + index / PIECES_ACROSS * GradientRing::CHUNK_GAP,
                       k.tile() + index % PIECES_ACROSS * KRing::CHUNK_GAP);
    pieces.await_free();
    wgmma_wait<0>(), pin(piece.at);
    if (index == PIECES - 1) {
      d_s.release();
      if (ends_tile) k.release();
    }
  }

  // As they will lie among the sums.
  DEVICE void share_pieces(bool ends_tile) {
    ROLLED for (int index = 0; index < PIECES; index++) {
      Piece piece;
      compute<true>(piece, index, ends_tile);
      const int width = QuerySums::width(column_of_piece(index));
      UNROLL for (int column = 0; column < PIECE_COLUMNS && column < width; column += 16)
        UNROLL for (int r = 0; r < Mma::ROWS; r++)
          shared_store(piece_buffer(pieces, warp) + offset_of_four(width, Mma::lane_row(r) / 2, column),
                       bits_of(four_of(piece, column, r)));
      fence_async_proxy();
      pieces.publish();
    }
  }

  DEVICE void finish_block(Block block, u32 rank, bool ends_tile) {
    const u64 slot = slot_of(params, block);
    if (rank > 0) await_rank(params, slot + RANKS, rank);
    warp_sync();
    ROLLED for (int index = 0; index < PIECES; index++) {
      const int row = row_of_piece(index) + 16 * warp, column = column_of_piece(index);
      Piece piece = {};
      if (rank > 0) query_sums(params, block).load(piece, row, column);
      pin(piece.at);
      compute<false>(piece, index, ends_tile);
      const Block rows = block.down(row);
      store_gradient(query_rows(params, rows, column, piece_buffer(pieces, warp)), piece,
                     params.gradient_scale / gain_in(slot));
      warp_sync();
    }
  }

  DEVICE void run() {
    KeyTile tile;
    ROLLED for (WorkQueue queue; queue.take(tile);) {
      Visits ahead(params, tile);
      ROLLED for (bool more = ahead.next(params); more;) {
        const Visits visits = ahead;
        more = ahead.next(params);
        if (visits.is_last(params)) finish_block(visits.rows, visits.rank(params), !more);
        else share_pieces(!more);
      }
    }
  }
};
