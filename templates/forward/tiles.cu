// ---- Tiles: those of the keys that a block visits ----

// Tiles are visited from count - 1 down to 0. Those below `steady`, down to `last_steady`, need no mask, and every
// row has met a key before it reaches them. The others are edge tiles.
struct TileRange { int count, steady, last_steady; };

@if layout.has_tile_lists then
${include("forward/listed_tiles.cu")}
@else
// Tiles are numbered from the first one that the whole block sees.
DEVICE int unsplit_first_key(const Params &params, Block rows, int tile) {
@  if features.have.first_key then
  tile += (u32)key_start(params, sequence_of(params, rows), (u32)rows.row / BLOCK_M * BLOCK_M) / BLOCK_N;
@  end
  return tile * BLOCK_N;
}

DEVICE TileRange unsplit_tiles(const Params &params, Block rows, int count) {
  if (!row_exists(params, rows, 0)) return {};
  const Sequence sequence = sequence_of(params, rows);
  const int last_row = min(rows.row + count, row_count(params, rows)) - 1, origin = unsplit_first_key(params, rows, 0);
  int plain_end = key_limit(params, sequence, rows.row);
@  for _, feature in ipairs(features:with("first_hooked_key")) do
  plain_end = min(${feature.first_hooked_key}, plain_end);
@  end
  const u32 steady_keys = params.scale < 0 ? 0 : max(plain_end - origin - 1, 0);
@  if features.have.first_key then
  return {tiles_holding(max(key_limit(params, sequence, last_row) - origin, 0)), int(steady_keys / BLOCK_N),
          tiles_holding(key_start(params, sequence, last_row) - origin)};
@  else
  return {tiles_holding(key_limit(params, sequence, last_row)), int(steady_keys / BLOCK_N), 0};
@  end
}
@end

DEVICE int first_tile_of(Block rows) { return ${layout.packs_heads and "rows.first_tile" or 0}; }

DEVICE int first_key_of(const Params &params, Block rows, int tile) {
  return unsplit_first_key(params, rows, first_tile_of(rows) + tile);
}

// The tiles that `count` rows visit.
DEVICE TileRange key_tiles(const Params &params, Block rows, int count) {
@if layout.packs_heads then
  const TileRange all = unsplit_tiles(params, rows, count);
  const int ours = max(min(all.count - rows.first_tile, rows.tile_count), 0);
  return {ours, max(min(all.steady - rows.first_tile, ours - 1), 0), max(all.last_steady - rows.first_tile, 0)};
@else
  return unsplit_tiles(params, rows, count);
@end
}
