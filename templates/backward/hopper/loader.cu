// ---- Loader: one warp draws tiles from a counter, and its first lane loads them and their blocks of rows ----

struct Loader {
  const Params &params;
  QRing q;
  DOutRing d_out;
  KRing k;
@if sweep.d_k then
  VRing v;
@end

  DEVICE void load_rows(Block rows) {
    const Run place = query_place(params, rows);
    const u32 statistics = statistics_beside(q).address, barrier = q.full();
    q.load(q_map(params), place, 0, STATISTICS_BYTES);
    bulk_load(statistics, barrier, slot_of(params, rows), STATISTICS_BYTES);
    d_out.load(d_out_map(params), place);
  }

  // The buffers may be busy until the tile before has ended. Meanwhile this one can get as far as L2.
  DEVICE void prefetch_keys(Run keys) const {
@if sweep.kv_stages == 1 then
    UNROLL for (int column = 0; column < HEAD_DIM; column += 64) prefetch_box(k_map(params), keys, BLOCK_N, column);
@  if sweep.d_k then
    UNROLL for (int column = 0; column < VALUE_DIM; column += 64) prefetch_box(v_map(params), keys, BLOCK_N, column);
@  end
@end
  }

  DEVICE void load_keys(Run keys) {
@if sweep.d_k then
    v.load(v_map(params), keys);
@end
    k.load(k_map(params), keys);
  }
};

DEVICE void load_tiles(const Params &params, int sweep) {
  const bool leader = lane_index() == 0;
  Loader loader = {params};
  ROLLED for (WorkQueue queue;;) {
    const u32 index = warp_uniform(leader ? draw_tile(params, sweep) : 0);
    const KeyTile tile = index < key_tile_count(params) ? key_tile_at(params, index) : KeyTile{{}, -1};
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
