// A cache's lengths and indices are on the device. Whatever they hold, no access leaves K, V or the page table.

DEVICE int cached_length(const Params &params, int batch) {
  return params.cache_lengths ? clamped(load_int(params.cache_lengths, batch), 0, params.kv_length) : params.kv_length;
}

DEVICE Span new_span(const Params &params, int batch) {
  return params.kv_offsets ? span_of(params.kv_offsets, 0, batch, params.new_length) : Span{0, params.new_length};
}

DEVICE void find_in_cache(const Params &params, Block &block) {
  int end = min(cached_length(params, block.batch) + new_span(params, block.batch).length, params.kv_length);
@if not key.paged then
  block.cache_row = params.cache_rows ? load_int(params.cache_rows, block.batch) : block.batch;
  if ((u32)block.cache_row >= (u32)params.cache_entries) end = 0;
@end
  block.kv_start = params.cache_leftpad ? clamped(load_int(params.cache_leftpad, block.batch), 0, end) : 0;
  block.kv_length = end - block.kv_start;
}

// A sequence's keys from `slot` on, of which there are `left`. They belong to a row of the cache, or of the page table.
struct Keys { int owner, head, slot, left; };

DEVICE Keys key_place(const Params &, Block block, int kv_head, int key) {
  return {block.${key.paged and "batch" or "cache_row"}, kv_head, block.kv_start + key, block.kv_length - key};
}

// Its batch is negative if there is no such key. Nothing here waits for the page table.
DEVICE Place look_up(const Params &params, Keys keys, int down) {
  if (down >= keys.left) return {-1, keys.head, 0};
@if key.paged then
  const u32 slot = keys.slot + down;
  return {load_int(params.page_table, keys.owner * params.page_table_stride + slot / params.page_size), keys.head,
          int(slot % params.page_size)};
@else
  return {keys.owner, keys.head, keys.slot + down};
@end
}

// It is negative too if the page does not exist.
DEVICE Place checked(const Params &params, Place place) {
@if key.paged then
  place.batch = (u32)place.batch < (u32)params.cache_entries ? place.batch : -1;
@end
  return place;
}

DEVICE Place cache_place(const Params &params, Keys keys, int down) {
  return checked(params, look_up(params, keys, down));
}
