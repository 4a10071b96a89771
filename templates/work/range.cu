// ---- Range: which keys a row sees. Both ends of that range only ever move up with the row ----
@if key.chunk then

// A row that lies before key 0 is in no chunk.
DEVICE int chunk_start(const Params &params, int position) {
  return position < 0 ? -params.chunk : position - (u32)position % params.chunk;
}
@end

// One past the last key of `row`.
DEVICE int key_limit(const Params &params, Sequence sequence, int row) {
  int limit = sequence.kv_length;
@if layout.packs_heads then
  row = token_of(params, row);
@end
@if key.causal then
  limit = max(min(row + 1 + sequence.diagonal, limit), 0);
@end
@if key.chunk then
  limit = min(chunk_start(params, row + sequence.position) + params.chunk, limit);
@end
  return limit;
}
@local judges_tiles = layout.has_tile_lists or key.pass == "backward"
@if key.window or key.chunk or judges_tiles then

// Rows past the end follow the last one, so that they too meet a key before the steady tiles.
DEVICE int key_start(const Params &params, Sequence sequence, int row) {
  row = min(token_of(params, row), sequence.q_length - 1);
  int start = 0;
@  if key.window then
  start = max(row + sequence.lower_diagonal, start);
@  end
@  if key.chunk then
  start = max(chunk_start(params, row + sequence.position), start);
@  end
  return start;
}
@end

DEVICE int tiles_holding(u32 keys) { return (keys + BLOCK_N - 1) / BLOCK_N; }
@if judges_tiles then

// Whether every row of the block has `count` keys from `first_key` on in its range.
DEVICE bool is_within_range(const Params &params, Block block, int first_key, int count) {
  const Sequence sequence = sequence_of(params, block);
  return key_start(params, sequence, block.row + BLOCK_M - 1) <= first_key &&
         key_limit(params, sequence, block.row) >= first_key + count;
}
@end
