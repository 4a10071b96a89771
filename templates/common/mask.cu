@local bounded_below = key.window or key.chunk
// ---- Mask: which keys a row sees. Both ends of that range only ever move up with the row ----
@if key.chunk then

// A row that lies before key 0 is in no chunk.
DEVICE int chunk_start(const Params &params, int row) {
  const int position = row + params.position;
  return position < 0 ? -params.chunk : position - (u32)position % params.chunk;
}
@end

// One past the last key of `row`.
DEVICE int key_limit(const Params &params, int row) {
  int limit = params.kv_length;
@if key.causal then
  limit = max(min(row + 1 + params.diagonal, limit), 0);
@end
@if key.chunk then
  limit = min(chunk_start(params, row) + params.chunk, limit);
@end
  return limit;
}
@if bounded_below then

// Rows past the end follow the last one, so that they too meet a key before the steady tiles.
DEVICE int key_start(const Params &params, int row) {
  row = min(row, params.q_length - 1);
  int start = 0;
@  if key.window then
  start = max(row + params.lower_diagonal, start);
@  end
@  if key.chunk then
  start = max(chunk_start(params, row), start);
@  end
  return start;
}
@end

// Tiles are numbered from the first one that the row's block sees.
DEVICE int first_key_of(const Params &params, int row, int tile) {
@if bounded_below then
  tile += (u32)key_start(params, (u32)row / BLOCK_M * BLOCK_M) / BLOCK_N;
@end
  return tile * BLOCK_N;
}

// Tiles are visited from count - 1 down to 0. Those below `steady`, down to `last_steady`, need no mask, and every
// row has met a key before it reaches them. The others are edge tiles.
struct KeyTiles { int count, steady, last_steady; };

DEVICE int tiles_holding(u32 keys) { return (keys + BLOCK_N - 1) / BLOCK_N; }

DEVICE KeyTiles key_tiles(const Params &params, int row, int rows) {
  if (row >= params.q_length) return {};
  const int last_row = min(row + rows, params.q_length) - 1;
@if bounded_below then
  const int origin = first_key_of(params, row, 0);
  const u32 most_keys = max(key_limit(params, last_row) - origin, 0);
  const u32 hidden_keys = key_start(params, last_row) - origin;
  const u32 steady_keys = params.scale < 0 ? 0 : max(key_limit(params, row) - origin - 1, 0);
@else
  const u32 most_keys = key_limit(params, last_row), hidden_keys = 0;
  const u32 steady_keys = params.scale < 0 ? 0 : max(key_limit(params, row) - 1, 0);
@end
  return {tiles_holding(most_keys), int(steady_keys / BLOCK_N), tiles_holding(hidden_keys)};
}

// Readies an edge tile of the 16 rows from `row` on. The softmax takes the scale as positive.
DEVICE void mask_scores(const Params &params, Scores &scores, int row, int tile) {
  if (params.scale < 0)
    UNROLL for (int i = 0; i < Scores::SIZE; i++) scores.at[i] = -scores.at[i];
  const int first_key = first_key_of(params, row, tile);
@if bounded_below then
  if (key_start(params, row + 15) > first_key) {
    int hidden[2];
    UNROLL for (int half = 0; half < 2; half++)
      hidden[half] = key_start(params, row + lane_row(half)) - first_key - lane_column();
    UNROLL for (int i = 0; i < Scores::SIZE; i++)
      if (column_of(i) < hidden[half_of(i)]) scores.at[i] = -infinity();
  }
@end
  if (key_limit(params, row) >= first_key + BLOCK_N) return;
  int visible[2];
  UNROLL for (int half = 0; half < 2; half++)
    visible[half] = key_limit(params, row + lane_row(half)) - first_key - lane_column();
  UNROLL for (int i = 0; i < Scores::SIZE; i++)
    if (column_of(i) >= visible[half_of(i)]) scores.at[i] = -infinity();
}
@if key.softcap or key.alibi then

${include("common/modifiers.cu")}
@end
