@-- dV runs beside the vector work where it takes the same weights as dS does.
@local overlaps = sweep.d_k and sweep.d_v and not (key.dropout or key.softcap)
// ---- Key owners: each warpgroup has 64 of the tile's keys. They do not wait for each other, so that one's vector
// work runs under the other's products ----

struct KeyOwner {
  const Params &params;
  const int warp_key;
  WarpKeys keys;
  QRing q;
  DOutRing d_out;
  Keys<KRing, HEAD_DIM, ${sweep.held_columns}> k;
@if sweep.d_k then
  Keys<VRing, VALUE_DIM> v;
  GradientRing d_s;
  Fragment<HEAD_DIM> d_k;
  float gain = 1.f;
@end
@if sweep.d_v then
  Fragment<VALUE_DIM> d_v;
@end

  DEVICE KeyOwner(const Params &params, int warp) : params(params), warp_key(16 * warp) {}

  DEVICE void compute_weights(Places at, bool partly_masked, Scores &weights, Scores &derivatives) {
    q.await_full();
    k.issue(weights, warp_key, q);
    q.await_full();  // again, to end the basic block: ptxas would put what follows between the products
    const Normalizer normalizer(statistics_beside(q));
    wgmma_wait<0>();
    pin(weights.at);
    recompute_weights(at, normalizer, partly_masked, weights, derivatives);
  }

@if sweep.d_v and not overlaps then
  DEVICE void issue_d_v(Operands &kept) {
    pin(kept.at);
    d_out.await_full();
    issue_sum(d_v, kept, d_out);
  }

@end
@if sweep.d_k then
  // Issues dV on the way, if this sweep has it. Rounded, the weights leave their registers to dP.
  DEVICE void compute_d_p(Places at, Scores &weights, Scores &derivatives, Operands &held, Scores &d_p) {
@  if sweep.d_v and not overlaps then
    Operands kept = rounded_if_kept(at, weights);
@  end
@  if key.softcap and not key.bias_gradient then
    UNROLL for (int i = 0; i < Scores::SIZE; i++) weights.at[i] *= derivatives.at[i], derivatives.at[i] = 1.f;
@  end
    held = rounded(weights);
    pin(held.at);
@  if sweep.d_v and not overlaps then
    issue_d_v(kept);
    wgmma_wait<0>();
    pin(kept.at);
@  end
    d_out.await_full();
    v.issue(d_p, warp_key, d_out);
@  if overlaps then
    issue_sum(d_v, held, d_out);
@  end
    d_s.await_free();
    ${overlaps and "wgmma_wait<1>();" or "wgmma_wait<0>(), d_out.release();"}
    pin(d_p.at);
  }

  DEVICE void visit(const Visits &visits) {
    const Places at = {params, visits.rows, keys};
    Scores weights, derivatives, d_p;
    Operands held, unused, gradients;
    compute_weights(at, visits.is_partly_masked(), weights, derivatives);
    change_gain(d_k, gain, statistics_beside(q).gain());
    gain = statistics_beside(q).gain();
    compute_d_p(at, weights, derivatives, held, d_p);
    weights = widened(held);
    differentiate(at, statistics_beside(q)[DELTA], gain, weights, d_p, derivatives, unused, gradients);
    pin(gradients.at);

    share_operands(d_s.tile(), warp_key, 0, gradients);
    issue_sum(d_k, gradients, q);
    fence_async_proxy();
    d_s.publish();
@  if overlaps then
    wgmma_wait<1>();
    pin(held.at);
    d_out.release();
@  end
    wgmma_wait<0>();
    pin(d_k.at), ${sweep.d_v and "pin(d_v.at), " or ""}pin(gradients.at);
    q.release();
  }
@else
  DEVICE void visit(const Visits &visits) {
    const Places at = {params, visits.rows, keys};
    Scores weights, derivatives;
    compute_weights(at, visits.is_partly_masked(), weights, derivatives);
    Operands kept = rounded_if_kept(at, weights);
    issue_d_v(kept);
    q.release();
    wgmma_wait<0>();
    pin(d_v.at), pin(kept.at);
    d_out.release();
  }
@end

  DEVICE void visit_all(KeyTile tile) {
    Visits visits(params, tile);
    if (!visits.next(params)) return;
    keys.take(params, tile.sequence, tile.first_key + warp_key);
@if sweep.d_k then
    v.take(warp_key);
@end
    k.take(warp_key);
    ROLLED do visit(visits);
    while (visits.next(params));
@if sweep.d_k then
    v.release(), k.advance();  // dQ is the last to need K
@else
    k.release();
@end
  }

  DEVICE void run() {
    KeyTile tile;
    ROLLED for (WorkQueue queue; queue.take(tile);) {
@for _, sum in ipairs({ "d_k", "d_v" }) do
@  if sweep[sum] then
      ${sum} = {}, pin(${sum}.at);
@  end
@end
      visit_all(tile);
@if sweep.d_k then
      d_s.await_free();  // results leave through the rows that this warp's next dS will take
      const u32 staging = d_s.tile() + warp_key * 128;
      store_gradient(key_rows(params, params.d_k, tile, warp_key, 0, HEAD_DIM, staging), d_k,
                     params.gradient_scale / gain);
@else
      const u32 staging = shared_base() + ${sweep.at.gradients} + warp_key * 128;
@end
@if sweep.d_v then
      store_gradient(key_rows(params, params.d_v, tile, warp_key, 0, VALUE_DIM, staging), d_v, kept_weight(params));
@end
      warp_sync();  // or ptxas takes the loop for divergent, and gives up its uniform registers
    }
  }
};
