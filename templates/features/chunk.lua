-- A row sees only the chunk of keys in which its own position lies.

---@type Feature
return {
  first_key = "chunk_start(params, position)",
  end_key = "chunk_start(params, position) + params.chunk",
  schedule = { v_ahead = 0 }, -- too few rows share a key
  helpers = [[
// A row that lies before key 0 is in no chunk.
DEVICE int chunk_start(const Params &params, int position) {
@if key.share then
  const int whole = position + params.origin_key;
  return whole < 0 ? -params.chunk : position - (u32)whole % params.chunk;
@else
  return position < 0 ? -params.chunk : position - (u32)position % params.chunk;
@end
}]],
}
