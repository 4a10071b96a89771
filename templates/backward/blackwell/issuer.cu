${include("pipeline/blackwell/products.cu")}

// ---- Issuer: one warp issues every product. The next visit's scores go ahead, to keep the key owners busy ----

struct Issuer {
  static constexpr int HEAD_COLUMNS = whole_steps(HEAD_DIM), VALUE_COLUMNS = whole_steps(VALUE_DIM);
  const Params &params;
  QRing q;
  DOutRing d_out;
  KRing k;
  VRing v;
  ScoreCells scores;
  GradientCells gradients;
  QueryCells queries;

  template <class Product, class Cells> DEVICE void fill(Cells &cells, Product product) {
    if (elect_one()) product(), tensor_commit(cells.full());
    cells.advance();
  }
  template <class Product, class Tiles> DEVICE void use_up(Tiles &tiles, Product product) {
    if (elect_one()) product(), tensor_commit(tiles.free());
    tiles.advance();
  }

  DEVICE void issue_scores(const QRing &rows) {
    rows.await_full();
    fill(scores, [&] {
      issue_product<HEAD_COLUMNS / 16>(scores.COLUMN, BLOCK_N, BLOCK_M, KMajor<KRing>{k.tile()}, KMajor<QRing>{rows.tile()},
                                       false);
    });
  }

  DEVICE void issue_d_p_and_d_v(bool accumulate) {
    d_out.await_full();
    if (queries.COLUMN == gradients.COLUMN) queries.await_readers();
    fill(gradients, [&] {
      issue_product<VALUE_COLUMNS / 16>(gradients.COLUMN, BLOCK_N, BLOCK_M, KMajor<VRing>{v.tile()},
                                        KMajor<DOutRing>{d_out.tile()}, false);
    });
    scores.await_readers();
    use_up(d_out, [&] {
      issue_product<BLOCK_M / 16>(ResultCells::COLUMN, BLOCK_N, VALUE_COLUMNS, InTensorMemory{scores.COLUMN},
                                  Transposed{d_out.tile(), DOutRing::CHUNK_GAP}, accumulate);
    });
  }

  DEVICE void issue_d_k_and_d_q(bool accumulate) {
    gradients.await_readers();
    use_up(q, [&] {
      issue_product<BLOCK_M / 16>(D_K_COLUMN, BLOCK_N, HEAD_COLUMNS, InTensorMemory{gradients.COLUMN},
                                  Transposed{q.tile(), QRing::CHUNK_GAP}, accumulate);
    });
    UNROLL for (int first = 0; first < HEAD_COLUMNS; first += ROUND_COLUMNS) {
      queries.await_readers();
      fill(queries, [&] {
        issue_product<BLOCK_N / 16>(queries.COLUMN, BLOCK_M, min(HEAD_COLUMNS - first, ROUND_COLUMNS),
                                    Transposed{gradient_buffer(), SHARED_CHUNK_BYTES},
                                    Transposed{k.tile() + first / 64 * KRing::CHUNK_GAP, KRing::CHUNK_GAP}, false);
      });
    }
  }

  DEVICE void visit_all(Visits visits) {
    k.await_full(), v.await_full();
    issue_scores(q);
    ROLLED for (bool more = true, accumulate = false; more; accumulate = true) {
      issue_d_p_and_d_v(accumulate);
      QRing next = q;
      next.advance();
      more = visits.next(params);
      more ? issue_scores(next) : use_up(v, [] {});
      issue_d_k_and_d_q(accumulate);
    }
    use_up(k, [] {});
    if (elect_one()) tensor_commit(ResultCells().full());
  }

  DEVICE void run() {
    KeyTile tile;
    ROLLED for (WorkQueue queue; queue.take(tile);)
      if (Visits visits(params, tile); visits.next(params)) visit_all(visits);
  }
};
