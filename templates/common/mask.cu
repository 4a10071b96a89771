// ---- Mask: which keys a row sees ----

// One past the last key of `row`.
DEVICE int key_limit(const Params &params, int row) {
@if key.causal then
  return max(min(row + 1 + params.diagonal, params.kv_length), 0);
@else
  return params.kv_length;
@end
}

// Tiles are visited from count - 1 down to 0. Those below `steady` need no mask, and every row
// has met a key before it reaches them. The others are edge tiles.
struct KeyTiles { int count, steady; };

DEVICE KeyTiles key_tiles(const Params &params, int row, int rows) {
  if (row >= params.q_length) return {0, 0};
  const u32 most_keys = key_limit(params, min(row + rows, params.q_length) - 1);
  const u32 steady_keys = params.scale < 0 ? 0 : max(key_limit(params, row) - 1, 0);
  return {int((most_keys + BLOCK_N - 1) / BLOCK_N), int(steady_keys / BLOCK_N)};
}

// Readies an edge tile of the 16 rows from `row` on. The softmax takes the scale as positive.
DEVICE void mask_scores(const Params &params, Scores &scores, int row, int tile) {
  if (params.scale < 0)
    UNROLL for (int i = 0; i < Scores::SIZE; i++) scores.at[i] = -scores.at[i];
  if (key_limit(params, row) >= (tile + 1) * BLOCK_N) return;
  int visible[2];
  UNROLL for (int half = 0; half < 2; half++)
    visible[half] = key_limit(params, row + lane_row(half)) - tile * BLOCK_N - lane_column();
  UNROLL for (int i = 0; i < Scores::SIZE; i++)
    if (column_of(i) >= visible[half_of(i)]) scores.at[i] = -infinity();
}
