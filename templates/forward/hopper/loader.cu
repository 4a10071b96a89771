// ---- Loader: another producer loads K and V ----

@if key.paged then
${include("pipeline/hopper/gatherer.cu")}

DEVICE void gather_pages(const Params &params, bool of_keys) {
  if (of_keys) {
    KeyGatherer k = {params, params.k, k_map(params)};
    each_item<false>(params, [&](Block block, int tiles) { k.load_block(block, tiles, 0, true); });
  } else {
    Gatherer<VRing, VALUE_DIM / ELEMENTS_IN_A_COLUMN> v = {params, params.v, v_map(params)};
    each_item(params, [&](Block block, int tiles) { v.load_block(block, tiles, first_column_of(block), false); });
  }
}

// Pages take many small copies, so K and V have a whole warp each.
DEVICE void load_pages(const Params &params, bool of_keys) {
  if (has_small_pages(params)) return gather_pages(params, of_keys);
  const bool asks = of_keys && lane_index() == 0;
  KRing k;
  VRing v;
  ROLLED for (WorkQueue queue;;) {
    queue.await_full();
    const WorkItem item = queue.read();
    warp_sync();
    of_keys ? queue.advance() : queue.release();
    if (item.order == STOP) return;
    const int tiles = key_tiles(params, item.block, BLOCK_M).count;
    const int kv_head = kv_head_of(params, item.block.head);
    mbarrier_arrive_if(asks && tiles == 0, work_wanted());

    // Pages are looked up one tile ahead.
    Keys keys;
    Place piece;
    ROLLED for (int tile = tiles; tile >= 0; tile--) {
      Keys next_keys = {};
      if (tile > 0) next_keys = key_place(params, item.block, kv_head, first_key_of(params, item.block, tile - 1));
      const Place next_piece =
          look_up(params, next_keys, min(int(lane_index() * params.piece_rows), BLOCK_N - 1), params.piece_rows);
      if (tile < tiles) {
        mbarrier_arrive_if(asks && tile == min(tiles - 1, LEAD), work_wanted());
        if (of_keys) k.load_pages(params, k_map(params), keys, piece);
        else v.load_pages(params, v_map(params), keys, piece, first_column_of(item.block));
      }
      keys = next_keys, piece = next_piece;
    }
  }
}
@else
// K runs one tile ahead of V, across blocks too, because that is the order of their use.
DEVICE void load_keys_and_values(const Params &params) {
  KRing k;
  VRing v;
  Run owed;
  int owed_column = 0;
  bool owes_v = false;
  ROLLED for (WorkQueue queue;; queue.advance()) {
    queue.await_full();
    const WorkItem item = queue.read();
    const int tiles = key_tiles(params, item.block, BLOCK_M).count;
    const int kv_head = kv_head_of(params, item.block.head);
    ROLLED for (int tile = tiles - 1; tile >= 0; tile--) {
      mbarrier_arrive_if(tile == min(tiles - 1, LEAD), work_wanted());
      const auto place = key_place(params, item.block, kv_head, first_key_of(params, item.block, tile));
      const Run keys = ${key.cache and "{{place.owner, place.head, place.slot}, place.left}" or "place"};
      k.load(k_map(params), keys);
      if (owes_v) v.load(v_map(params), owed, owed_column);
      owed = keys, owed_column = first_column_of(item.block), owes_v = true;
    }
    if (tiles > 0) continue;
    if (owes_v) v.load(v_map(params), owed, owed_column);
    owes_v = false;
    if (item.order == STOP) return;
    mbarrier_arrive_if(true, work_wanted());
  }
}
@end
