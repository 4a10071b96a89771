// ---- Key owners: each warp has 16 of the tile's keys, and makes the operands of their dV and dK ----

struct KeyOwner {
  const Params &params;
  const int warp_key;  // and its first lane of tensor memory
  WarpKeys keys;
  QRing q;
  ScoreCells scores;
  GradientCells gradients;
  ResultCells results;
  Features features;
  float gain = 1.f;

  DEVICE KeyOwner(const Params &params, int warp) : params(params), warp_key(32 * (warp % 4) + 16 * (warp / 4)) {}

  // One block of rows.
  DEVICE void visit(const Visits &visits, bool is_first) {
    const Places at = {params, visits.rows, keys, visits.list_entry()};
    q.await_full();
    const Statistics statistics = statistics_beside(q);
    features.begin_tile(at);

    Scores weights = take(scores);
    Scores derivatives = recompute_weights(at, features, Normalizer(statistics), weights);
    give(scores, rounded_if_kept(at, features, weights));
    const Operands held = hold(weights, derivatives);

    gradients.await_product();  // and so for the dK and dQ before
    if (!is_first) rescale_d_k(statistics.gain());
    gain = statistics.gain();
    Scores d_p = take(gradients);
    Operands unused, d_s;
    differentiate(at, features, statistics[DELTA], gain, widened(held), d_p, derivatives, unused, d_s);
    share_operands(gradient_buffer(), warp_key, 0, d_s);  // for dQ
    fence_async_proxy();
    give(gradients, d_s);
    q.advance();
  }

  template <class Cells> DEVICE Scores take(const Cells &cells) const {
    cells.await_product();
    return load_cells<BLOCK_M>(warp_key, cells.COLUMN);
  }

  template <class Cells> DEVICE void give(Cells &cells, const Operands &operands) const {
    tensor_store_operands<Operands::SIZE>(tensor_address(warp_key, cells.COLUMN), operands.at);
    tensor_await_stores();
    cells.give_back();
  }

  DEVICE void rescale_d_k(float new_gain) const {
    if (!changes_gain(gain, new_gain)) return;
    ROLLED for (u32 column = D_K_COLUMN; column < D_K_COLUMN + HEAD_DIM; column += 16) {
      Fragment<16> piece = load_cells<16>(warp_key, column);
      change_gain(piece, gain, new_gain);
      tensor_store_fragment<8>(tensor_address(warp_key, column), piece.at);
    }
  }

  // Returns whether there was a visit.
  DEVICE bool visit_all(KeyTile tile) {
    Visits visits(params, tile);
    if (!visits.next(params)) return false;
    keys.take(params, tile.sequence, tile.first_key + warp_key);
    ROLLED for (bool more = true, is_first = true; more; more = visits.next(params), is_first = false) visit(visits, is_first);
    features.end_visits(params);
    results.await_product(), results.advance();
    return true;
  }

  template <int COLUMNS> DEVICE Fragment<whole_steps(COLUMNS)> result(bool was_visited, u32 column) const {
    if (was_visited) return load_cells<whole_steps(COLUMNS)>(warp_key, column);
    return {};
  }

  DEVICE void run() {
    KeyTile tile;
    ROLLED for (WorkQueue queue; queue.take(tile); warp_sync()) {
      const bool was_visited = visit_all(tile);
      const KeyResults to = {params, tile, warp_key, 0, gradient_buffer() + warp_key * 128};
      to.put_d_v(result<VALUE_DIM>(was_visited, results.COLUMN));
      to.put_d_k(result<HEAD_DIM>(was_visited, D_K_COLUMN), gain);
    }
  }
};
