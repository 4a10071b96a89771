@local bounded_below = key.window or key.chunk
// ---- Mask: the tiles that a block visits, and the scores that they hide ----

// Tiles are visited from count - 1 down to 0. Those below `steady`, down to `last_steady`, need no mask, and every
// row has met a key before it reaches them. The others are edge tiles.
struct KeyTiles { int count, steady, last_steady; };

@if layout.has_tile_lists then
${include("work/explicit_masks.cu")}

${include("work/tile_lists.cu")}

${include("forward/listed_tiles.cu")}
@else
// Tiles are numbered from the first one that the whole block sees.
DEVICE int unsplit_first_key(const Params &params, Block rows, int tile) {
@  if bounded_below then
  tile += (u32)key_start(params, sequence_of(params, rows), (u32)rows.row / BLOCK_M * BLOCK_M) / BLOCK_N;
@  end
  return tile * BLOCK_N;
}

DEVICE KeyTiles unsplit_tiles(const Params &params, Block rows, int count) {
  if (!row_exists(params, rows, 0)) return {};
  const Sequence sequence = sequence_of(params, rows);
  const int last_row = min(rows.row + count, row_count(params, rows)) - 1, origin = unsplit_first_key(params, rows, 0);
  const u32 steady_keys = params.scale < 0 ? 0 : max(key_limit(params, sequence, rows.row) - origin - 1, 0);
@  if bounded_below then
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
DEVICE KeyTiles key_tiles(const Params &params, Block rows, int count) {
@if layout.packs_heads then
  const KeyTiles all = unsplit_tiles(params, rows, count);
  const int ours = max(min(all.count - rows.first_tile, rows.tile_count), 0);
  return {ours, max(min(all.steady - rows.first_tile, ours - 1), 0), max(all.last_steady - rows.first_tile, 0)};
@else
  return unsplit_tiles(params, rows, count);
@end
}

// Readies an edge tile of 16 rows. The softmax takes the scale as positive.
DEVICE void mask_scores(const Params &params, Scores &scores, Block rows, int tile) {
  if (params.scale < 0)
    UNROLL for (int i = 0; i < Scores::SIZE; i++) scores.at[i] = -scores.at[i];
  const Sequence sequence = sequence_of(params, rows);
  const int first_key = first_key_of(params, rows, tile);
@if layout.has_tile_lists then
  if (is_partly_masked(params, rows, first_tile_of(rows) + tile)) apply_masks(params, scores, rows, first_key);
@end
@if bounded_below then
  if (key_start(params, sequence, rows.row + 15) > first_key) {
    int hidden[2];
    UNROLL for (int half = 0; half < 2; half++)
      hidden[half] = key_start(params, sequence, rows.row + lane_row(half)) - first_key - lane_column();
    UNROLL for (int i = 0; i < Scores::SIZE; i++)
      if (column_of(i) < hidden[half_of(i)]) scores.at[i] = -infinity();
  }
@end
  if (key_limit(params, sequence, rows.row) >= first_key + BLOCK_N) return;
  int visible[2];
  UNROLL for (int half = 0; half < 2; half++)
    visible[half] = key_limit(params, sequence, rows.row + lane_row(half)) - first_key - lane_column();
  UNROLL for (int i = 0; i < Scores::SIZE; i++)
    if (column_of(i) >= visible[half_of(i)]) scores.at[i] = -infinity();
}
@if layout.modified then

${include("features/modifiers.cu")}
@end
@if key.dropout then

${include("features/dropout.cu")}
@end
