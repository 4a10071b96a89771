// ---- Key owners: each warpgroup has 64 of the tile's keys. They do not wait for each other, so that one's vector
// work runs under the other's products ----

// dV runs beside the vector work where it takes the same weights as dS does. Otherwise it goes first.
constexpr bool D_V_OVERLAPS = HAS_D_V && ${not (features.have.weight_gain or features.have.derivative)};
constexpr bool D_V_LEADS = HAS_D_V && !D_V_OVERLAPS;

struct KeyOwner {
  const Params &params;
  const int warp_key;
  WarpKeys keys;
  QRing q;
  DOutRing d_out;
  Keys<KRing, HEAD_DIM, ${sweep.held_columns}> k;
  Keys<VRing, VALUE_DIM> v;
  GradientRing d_s;
  Features features;
  Fragment<HEAD_DIM> d_k;
  Fragment<VALUE_DIM> d_v;
  float gain = 1.f;

  DEVICE KeyOwner(const Params &params, int warp) : params(params), warp_key(16 * warp) {}

  // One block of rows.
  DEVICE void visit(const Visits &visits) {
    const Places at = {params, visits.rows, keys, visits.list_entry()};
    Scores weights, d_p;
    Scores derivatives = compute_weights(at, weights);
    if constexpr (!HAS_D_K) return add_d_v_alone(at, weights);

    change_gain(d_k, gain, statistics_beside(q).gain());
    gain = statistics_beside(q).gain();
    Operands held, unused, gradients;
    compute_d_p(at, weights, derivatives, held, d_p);
    differentiate(at, features, statistics_beside(q)[DELTA], gain, widened(held), d_p, derivatives, unused, gradients);
    pin(gradients.at);

    share_operands(d_s.tile(), warp_key, 0, gradients);  // for dQ
    issue_sum(d_k, gradients, q);
    fence_async_proxy();
    d_s.publish();
    if (D_V_OVERLAPS) wgmma_wait<1>(), pin(held.at), d_out.release();
    wgmma_wait<0>(), pin(d_k.at);
    if (HAS_D_V) pin(d_v.at);
    pin(gradients.at);
    q.release();
  }

  // Returns the modifiers' derivatives.
  DEVICE Scores compute_weights(Places at, Scores &weights) {
    q.await_full();
    k.issue(weights, warp_key, q);
    q.await_full();  // again, to end the basic block: ptxas would put what follows between the products
    const Normalizer normalizer(statistics_beside(q));
    features.begin_tile(at);
    wgmma_wait<0>(), pin(weights.at);
    return recompute_weights(at, features, normalizer, weights);
  }

  DEVICE void issue_d_v(Operands &kept) {
    pin(kept.at);
    d_out.await_full();
    issue_sum(d_v, kept, d_out);
  }

  // Issues dV on the way, if this sweep has it.
  DEVICE void compute_d_p(Places at, Scores &weights, Scores &derivatives, Operands &held, Scores &d_p) {
    Operands kept;
    if (D_V_LEADS) kept = rounded_if_kept(at, features, weights);
    held = hold(weights, derivatives);
    if (D_V_LEADS) issue_d_v(kept), wgmma_wait<0>(), pin(kept.at);

    d_out.await_full();
    v.issue(d_p, warp_key, d_out);
    if (D_V_OVERLAPS) issue_sum(d_v, held, d_out);
    d_s.await_free();
    if (D_V_OVERLAPS) wgmma_wait<1>();
    else wgmma_wait<0>(), d_out.release();
    pin(d_p.at);
  }

  DEVICE void add_d_v_alone(Places at, const Scores &weights) {
    Operands kept = rounded_if_kept(at, features, weights);
    issue_d_v(kept);
    q.release();
    wgmma_wait<0>(), pin(d_v.at), pin(kept.at);
    d_out.release();
  }

  DEVICE void visit_all(KeyTile tile) {
    Visits visits(params, tile);
    if (!visits.next(params)) return;
    keys.take(params, tile.sequence, tile.first_key + warp_key);
    if (HAS_D_K) v.take(warp_key);
    k.take(warp_key);
    ROLLED do visit(visits);
    while (visits.next(params));
    features.end_visits(params);
    if (HAS_D_K) v.release(), k.advance();  // dQ is the last to need K
    else k.release();
  }

  DEVICE void run() {
    KeyTile tile;
    ROLLED for (WorkQueue queue; queue.take(tile);) {
      if (HAS_D_K) d_k = {}, pin(d_k.at);
      if (HAS_D_V) d_v = {}, pin(d_v.at);
      visit_all(tile);
      if (HAS_D_K) d_s.await_free();  // results leave through the rows that this warp's next dS will take
      const KeyResults results = {params, tile, warp_key, 0, d_s.tile() + warp_key * 128};
      if (HAS_D_K) results.put_d_k(d_k, gain);
      if (HAS_D_V) results.put_d_v(d_v);
      warp_sync();  // or ptxas takes the loop for divergent, and gives up its uniform registers
    }
  }
};
