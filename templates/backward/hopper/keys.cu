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
@end
@if sweep.d_v then
  Fragment<VALUE_DIM> d_v;
@end

  DEVICE KeyOwner(const Params &params, int warp) : params(params), warp_key(16 * warp) {}

  DEVICE void compute_weights(Square at, bool partly_masked, Scores &weights, Scores &slopes) {
    q.await_full();
    k.issue(weights, warp_key, q);
    q.await_full();  // again, to end the basic block: ptxas would put what follows between the products
    const Normalizer normalizer(statistics_beside(q));
    wgmma_wait<0>();
    pin(weights.at);
    recompute_weights(at, normalizer, partly_masked, weights, slopes);
  }

  DEVICE void visit(const Visits &visits) {
    const Square at = {params, visits.rows, keys};
    Scores weights, slopes;
    compute_weights(at, visits.is_partly_masked(), weights, slopes);
@local shares_weights = sweep.d_k and sweep.d_v and not (key.dropout or key.softcap)
@if sweep.d_v and not shares_weights then
    Operands kept = rounded_if_kept(at, weights);
    pin(kept.at);
@end
@if not sweep.d_k then
    d_out.await_full();
    issue_sum(d_v, kept, d_out);
    q.release();
    wgmma_wait<0>();
    pin(d_v.at), pin(kept.at);
    d_out.release();
@else
@  if key.softcap and not key.bias_gradient then
    UNROLL for (int i = 0; i < Scores::SIZE; i++) weights.at[i] *= slopes.at[i], slopes.at[i] = 1.f;
@  end
    Operands held = rounded(weights);  // they leave their registers to dP
    pin(held.at);

    d_out.await_full();
    Scores gradients;
@  if shares_weights then
    issue_sum(d_v, held, d_out);
    v.issue(gradients, warp_key, d_out);
    wgmma_commit();
    d_s.await_free();
    wgmma_wait<1>();
@  else
@    if sweep.d_v then
    issue_sum(d_v, kept, d_out);
    wgmma_wait<0>();
    pin(kept.at);
@    end
    v.issue(gradients, warp_key, d_out);
    d_s.await_free();
    wgmma_wait<0>();
    d_out.release();
@  end
    pin(gradients.at);

    Operands unused, rounded_gradients;
    weights = widened(held);
    differentiate(at, statistics_beside(q)[DELTA], weights, gradients, slopes, unused, rounded_gradients);
    pin(rounded_gradients.at);
    share_operands(d_s.tile(), warp_key, 0, rounded_gradients);
    issue_sum(d_k, rounded_gradients, q);
    fence_async_proxy();
    d_s.publish();
@  if shares_weights then
    wgmma_wait<1>();
    pin(held.at);
    d_out.release();
@  end
    wgmma_wait<0>();
    pin(d_k.at), ${sweep.d_v and "pin(d_v.at), " or ""}pin(rounded_gradients.at);
    q.release();
@end
  }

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
    ROLLED for (TicketRing tickets; tickets.take(tile);) {
@for _, sum in ipairs({ "d_k", "d_v" }) do
@  if sweep[sum] then
      ${sum} = {}, pin(${sum}.at);
@  end
@end
      visit_all(tile);
@if sweep.d_k then
      d_s.await_free();  // results leave through the rows that this warp's next dS will take
      const u32 staging = d_s.tile() + warp_key * 128;
      store_gradient(key_rows(params, params.d_k, tile, warp_key, 0, HEAD_DIM, staging), d_k, params.gradient_scale);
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
