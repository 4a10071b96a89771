// ---- Loader: one warp takes tiles from the scheduler, and its first lane loads them and their blocks of rows ----

struct Loader {
  const Params &params;
  QRing q;
  DOutRing d_out;
  KRing k;
  VRing v;

  DEVICE void load_rows(Block rows) {
    const Run place = query_place(params, rows);
    const u32 statistics = statistics_beside(q).address, barrier = q.full();
    q.load(q_map(params), place, 0, STATISTICS_BYTES);
    bulk_load(statistics, barrier, slot_of(params, rows), STATISTICS_BYTES);
    d_out.load(d_out_map(params), place);
  }

  // A single stage is busy until the tile before has ended. Meanwhile this one can get as far as L2.
  DEVICE void prefetch_keys(Run keys) const {
    if (KRing::SIZE > 1) return;
    UNROLL for (int column = 0; column < HEAD_DIM; column += 64) prefetch_box(k_map(params), keys, BLOCK_N, column);
    UNROLL for (int column = 0; HAS_D_K && column < VALUE_DIM; column += 64)
      prefetch_box(v_map(params), keys, BLOCK_N, column);
  }

  DEVICE void load_keys(Run keys) {
    if (HAS_D_K) v.load(v_map(params), keys);
    k.load(k_map(params), keys);
  }
};

DEVICE void load_tiles(const Params &params, int sweep) {
  const bool leader = lane_index() == 0;
  Loader loader = {params};
  Scheduler scheduler = {{sweep}};
  ROLLED for (WorkQueue queue;;) {
    KeyTile tile = {{}, -1};
    if (scheduler.next(params, tile) && has_nothing_to_do(params, tile)) continue;
    if (leader) queue.post(tile);
    if (tile.first_key < 0) return;
    Visits visits(params, tile);
    if (!visits.next(params)) continue;
    if (leader) {
      const Run keys = key_place(params, tile.sequence, tile.sequence.head, tile.first_key);
      loader.prefetch_keys(keys), loader.load_rows(visits.rows), loader.load_keys(keys);
    }
    ROLLED for (warp_sync(); visits.next(params); warp_sync())
      if (leader) loader.load_rows(visits.rows);
  }
}
