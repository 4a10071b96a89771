// ---- Loader: a warp loads each tile once ----

@if key.paged then
${include("pipeline/hopper/gatherer.cu")}

@end
DEVICE void load_tiles(const Params &params) {
@if key.paged then
  if (has_small_pages(params)) {
    KeyGatherer gatherer = {params, params.k, k_map(params)};
    return each_item(params, [&](Block block, int tiles) { gatherer.load_block(block, tiles, 0, true); });
  }
@end
  KRing k;
  each_item(params, [&](Block block, int tiles) {
    mbarrier_arrive_if(lane_index() == 0 && tiles == 0, work_wanted());
    ROLLED for (int tile = tiles - 1; tile >= 0; tile--) {
      mbarrier_arrive_if(lane_index() == 0 && tile == min(tiles - 1, LEAD), work_wanted());
      const Keys keys = key_place(params, block, block.head, first_key_of(params, block, tile));
@if key.paged then
      const int down = min(int(lane_index() * params.piece_rows), BLOCK_N - 1);
      k.load_pages(params, k_map(params), keys, look_up(params, keys, down, params.piece_rows));
@else
      if (lane_index() == 0) k.load(k_map(params), {{keys.owner, keys.head, keys.slot}, keys.left});
@end
    }
  });
}
@if key.e4m3_kv then

${include("pipeline/hopper/widen.cu")}

DEVICE void widen_tiles(const Params &params, int warp) {
  KRing k;
  each_item(params, [&](Block, int tiles) {
    ROLLED for (; tiles > 0; tiles--) {
      mbarrier_wait(k.landed(), k.lap);
      widen_tile<${layout.head_chunks}>(k, warp);
      fence_async_proxy();
      k.publish();
    }
  });
}
@end
