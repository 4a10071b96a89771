@local scattered = key.paged or layout.has_tile_lists
// ---- Loader: all threads copy the next tiles of K and V while they compute ----

struct Loader {
  static constexpr bool HAS_TWO_STAGES = ${schedule.stages == 2};
  const Params &params;
  const Block block;
  KTile k;
  VTile v;

  DEVICE int keys_in(int tile) const {
    return sequence_of(params, block).kv_length - first_key_of(params, block, tile);
  }

  // Where tiles follow each other in memory, only the first needs aiming for, and only it can end early.
  template <class Tiles>
  DEVICE void load(Tiles &tiles, const Tensor &tensor, int column, int tile, u32 stages_on, bool may_be_first) {
@if scattered then
    const auto keys = key_place(params, block, kv_head_of(params, block.head), first_key_of(params, block, tile));
@end
@if key.paged then
    tiles.load_pages(params, tensor, stages_on, keys, column);
@elseif scattered then
    tiles.aim(tensor, ${key.cache and "cache_place(params, keys, 0)" or "keys"}, column);
    tiles.load(tensor, stages_on, keys_in(tile));
@else
    tiles.load(tensor, stages_on, may_be_first ? keys_in(tile) : BLOCK_N);
@end
  }
  DEVICE void load_k(int tile, u32 stages_on, bool may_be_first) {
    load(k, params.k, 0, tile, stages_on, may_be_first);
  }
  DEVICE void load_v(int tile, u32 stages_on, bool may_be_first) {
    load(v, params.v, first_column_of(block), tile, stages_on, may_be_first);
  }

  // Q, and the first tile.
  DEVICE void start(int tile) {
@if not scattered then
    const auto first = key_place(params, block, kv_head_of(params, block.head), first_key_of(params, block, tile));
    const Place keys = ${key.cache and "cache_place(params, first, 0)" or "first"};
@end
    QTile q;
@if not layout.packs_heads then
    q.aim(params.q, query_place(params, block));
@end
@if not scattered then
    k.aim(params.k, keys), v.aim(params.v, keys, first_column_of(block));
@end
@if layout.packs_heads then
    gather_queries<BLOCK_M, THREADS>(params, block, q.base(), thread_index());
@else
    q.load(params.q, 0, row_count(params, block) - block.row);
@end
    load_k(tile, 0, true);
    if (HAS_TWO_STAGES) load_v(tile, 0, true);
  }

  // With one stage, V loads under the scores, and the next K under the rest.
  DEVICE void await_k(int tile, bool may_be_first) {
    await_tiles();
    if (!HAS_TWO_STAGES) load_v(tile, 0, may_be_first);
    else if (tile > 0) load_k(tile - 1, 1, false), load_v(tile - 1, 1, false);
  }
  DEVICE void await_v(int tile) {
    if (HAS_TWO_STAGES) return;
    await_tiles();
    if (tile > 0) load_k(tile - 1, 0, false);
  }
  DEVICE void advance() {
    if (HAS_TWO_STAGES) k.stage ^= 1, v.stage ^= 1;
  }
};
