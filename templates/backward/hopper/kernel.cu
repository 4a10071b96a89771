@local function wgmma(columns, a, b, fresh)
@  return ptx:wgmma({ format = key.dtype, columns = columns, a = a, b = b, fresh = fresh })
@end
${include("backward/preamble.cu")}
// ---- Pipeline: K and V come once, and then a ring of Q, dO and their statistics ----

constexpr int GROUPS = ${layout.warps // 4}, CONSUMER_WARPS = 4 * GROUPS, THREADS = ${layout.threads};

${include("hopper/rings.cu")}

@local at, stages = layout.at, schedule.stages
using KRing = TileRing<1, ${at.barriers}, ${at.k}, BLOCK_N, ${layout.head_chunks}>;
using VRing = TileRing<1, ${at.barriers + 16}, ${at.v}, BLOCK_N, ${layout.value_chunks}>;
using QRing = TileRing<${stages}, ${at.barriers + 32}, ${at.q}, BLOCK_M, ${layout.q_chunks}>;
using DOutRing = TileRing<${stages}, ${at.barriers + 32 + 16 * stages}, ${at.d_out}, BLOCK_M, ${layout.d_out_chunks}>;

DEVICE Statistics statistics_beside(const QRing &q) {
  return {shared_base() + ${at.statistics} + q.stage * STATISTICS_BYTES};
}

// One warp. Its lanes copy the statistics, which are free when Q is, and full when dO is.
DEVICE void produce(const Params &params, KeyTile tile) {
  const bool leader = lane_index() == 0;
  QRing q;
  DOutRing d_out;
  Visits visits(params, tile);
  ROLLED for (bool first = true; visits.next(params); first = false) {
    if (first && leader) {
      const Place keys = key_place(params, tile.sequence, tile.sequence.head, tile.first_key);
      KRing().load(params.k_map, keys), VRing().load(params.v_map, keys);
    }
    const Place rows = query_place(params, visits.rows);
    const u32 statistics = statistics_beside(q).address;
    q.await_free();
    warp_sync();
    if (leader) q.load(params.q_map, rows);
    else q.advance();
    for (u32 at = 16 * lane_index(); at < STATISTICS_BYTES; at += 16 * 32)
      copy_async(statistics + at, slot_of(params, visits.rows) + at, true);
    await_copies();
    warp_sync();
    if (leader) d_out.load(params.d_out_map, rows);
    warp_sync();
  }
}

// ---- Products ----

${include("hopper/operands.cu")}

// A warpgroup's 64 keys times the block's rows.
template <int COLUMNS, class Keys, class Rows>
DEVICE void issue_scores(Scores &product, int group_key, const Rows &rows) {
  const Operand a = Operand::at(Keys().tile() + group_key * 128), b = Operand::at(rows.tile());
  wgmma_fence();
  ${wgmma(schedule.block_m, "shared", "K_MAJOR", true)}(product.at, a.descriptor(), b.descriptor());
  UNROLL for (int step = 1; step < (COLUMNS + 15) / 16; step++)
    ${wgmma(schedule.block_m, "shared", "K_MAJOR")}(
        product.at, a.descriptor(step_offset<Keys>(step)), b.descriptor(step_offset<Rows>(step)), true);
  wgmma_commit();
}

@wgmma(layout.key_columns, "registers", "N_MAJOR")
@wgmma(layout.value_columns, "registers", "N_MAJOR")
template <int COLUMNS, class Rows>
DEVICE void issue_sum(Fragment<COLUMNS> &sum, const Operands &a, const Rows &rows, int slice) {
  const Operand b = Operand::at(rows.tile() + slice * (COLUMNS / 64) * Rows::CHUNK_GAP, Rows::CHUNK_GAP);
  wgmma_fence();
  UNROLL for (int step = 0; step < BLOCK_M / 16; step++)
    wgmma<FORMAT, COLUMNS, N_MAJOR>(sum.at, (const u32 *)a.at + 4 * step, b.descriptor(step * STEP_BYTES), true);
  wgmma_commit();
}

// dS K, for 64 rows.
DEVICE void issue_piece(Piece &piece, u32 gradients, int across) {
  const Operand a = Operand::at(gradients), b = Operand::at(KRing().tile() + across * KRing::CHUNK_GAP);
  wgmma_fence();
  ${wgmma(layout.piece_columns, "transposed", "N_MAJOR", true)}(piece.at, MMajor{a.descriptor()}, b.descriptor());
  UNROLL for (int step = 1; step < BLOCK_N / 16; step++)
    ${wgmma(layout.piece_columns, "transposed", "N_MAJOR")}(
        piece.at, MMajor{a.descriptor(step * STEP_BYTES)}, b.descriptor(step * STEP_BYTES), true);
  wgmma_commit();
}

// ---- Consumers: each warpgroup has 64 of the CTA's keys, and one slice of dK's and dV's columns ----

struct Consumer {
  static constexpr int KEY_WARPS = BLOCK_N / 16, PIECES = BLOCK_M / 64 * PIECES_ACROSS;
  const Params &params;
  const int warp, warp_key, slice;
  QRing q;
  DOutRing d_out;
  Fragment<KEY_COLUMNS> d_k = {};
  Fragment<VALUE_COLUMNS> d_v = {};
  QueryGradients d_q;
  WarpKeys keys;
  u32 parity = 0;  // dS has two buffers, so that one barrier a visit is enough

  DEVICE Consumer(const Params &params, int warp)
      : params(params), warp(warp), warp_key(warp % KEY_WARPS * 16),
        slice(${layout.slices > 1 and "warp / KEY_WARPS" or 0}) {}

  DEVICE u32 gradient_chunk(int chunk) const {
    return shared_base() + ${at.gradients} + (parity * (BLOCK_M / 64) + chunk) * GRADIENT_CHUNK_BYTES;
  }

  // A warpgroup with no piece left repeats the last and drops it: ptxas serializes products that depend on a branch.
  template <class Meanwhile> DEVICE void add_piece(const Visits &visits, int first, Meanwhile meanwhile) {
    const u32 index = min(first + warp / 4, PIECES - 1), chunk = index / PIECES_ACROSS, across = index % PIECES_ACROSS;
    Piece piece;
    issue_piece(piece, gradient_chunk(chunk), across);
    meanwhile();
    pin(piece.at);
    if (PIECES % GROUPS == 0 || first + warp / 4 < PIECES)
      d_q.add(params, visits, 64 * chunk + warp % 4 * 16, across, piece);
  }

  DEVICE void visit(const Visits &visits) {
    Scores weights, gradients, slopes;
    q.await_full();
    issue_scores<HEAD_DIM, KRing>(weights, warp_key / 64 * 64, q);
    d_out.await_full();
    issue_scores<VALUE_DIM, VRing>(gradients, warp_key / 64 * 64, d_out);

    const Square at = {params, visits.rows, keys};
    wgmma_wait<1>();
    pin(weights.at);
    recompute_weights(at, statistics_beside(q), visits.is_partly_masked(), weights, slopes);
    pin(weights.at);
    // Long since true, but it ends the basic block: ptxas would otherwise lift the wait over the exponentials.
    d_out.await_full();
    wgmma_wait<0>();
    pin(gradients.at);
    Operands rounded_weights, rounded_gradients;
    differentiate(at, statistics_beside(q), weights, gradients, slopes, slice == 0, rounded_weights, rounded_gradients);
    pin(rounded_weights.at), pin(rounded_gradients.at);

    // dV covers the barrier, and dK the additions to dQ.
    issue_sum(d_v, rounded_weights, d_out, slice);
    if (slice == 0) share_gradients(gradient_chunk(0), warp_key, rounded_gradients);
    fence_async_proxy();
    barrier_sync(1, 32 * CONSUMER_WARPS);
    add_piece(visits, 0, [&] {
      issue_sum(d_k, rounded_gradients, q, slice);
      wgmma_wait<1>();
      d_out.release();
    });
    wgmma_wait<0>();
    pin(d_k.at), pin(d_v.at), pin(rounded_weights.at), pin(rounded_gradients.at);
    q.release();
    UNROLL for (int first = GROUPS; first < PIECES; first += GROUPS) add_piece(visits, first, [] { wgmma_wait<0>(); });
    parity ^= 1;
  }

  DEVICE void run(KeyTile tile) {
    Visits visits(params, tile);
    keys.take(params, tile.sequence, tile.first_key + warp_key);
    pin(d_k.at), pin(d_v.at);
    bool more = visits.next(params);
    if (more) KRing().await_full(), VRing().await_full();
    ROLLED for (; more; more = visits.next(params)) visit(visits);
@if key.deterministic then
    d_q.pass_turn();
@end
    barrier_sync(1, 32 * CONSUMER_WARPS);
    store_key_gradients(params, tile, warp_key, slice, d_k, d_v);
  }
};

// A CTA for each tile of keys. Warpgroup 0 produces, the others consume.
KERNEL(THREADS, 1) void ${symbol}(ARGUMENT(Params) params) {
  KeyTile tile;
  if (!take_key_tile(params, tile)) return;
  const int warp = warp_uniform(thread_index() / 32);
  if (thread_index() == 0) KRing().init(), VRing().init(), QRing().init(), DOutRing().init();
  fence_async_proxy();
  cta_sync();

  if (warp < 4) {
@if layout.warps > 4 then
    shrink_registers<${layout.producer_registers}>();
@end
    if (warp == 0) produce(params, tile);
  } else {
@if layout.warps > 4 then
    grow_registers<${layout.registers.limit}>();
@end
    Consumer(params, warp - 4).run(tile);
  }
}
