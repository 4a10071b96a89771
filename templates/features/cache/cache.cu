// A cache's lengths and indices are on the device. Whatever they hold, no access leaves K, V or the page table.

DEVICE int cached_length(const Params &params, int batch) {
  return params.cache_lengths ? load_int(params.cache_lengths, batch) : params.kv_length;
}

constexpr bool ROTATES_EACH_QUERY = ${features.have.range};  // for its own position

DEVICE bool leaves_rotary_tables(const Params &params, Spans spans, int batch) {
  if (params.rotary_dim == 0) return false;
  const int first = load_int(params.rotary_lengths, batch);
  const int count = max(spans.keys.length, ROTATES_EACH_QUERY ? spans.queries.length : min(spans.queries.length, 1));
  return count > 0 && (first < 0 || first > params.rotary_length - count);
}

// A sequence with a mistake has no keys, and its kv_start is minus the mistake.
DEVICE int mistake_of(Block block) { return max(-block.kv_start, 0); }
DEVICE void mark_mistaken(Block &block, Mistake mistake) { block.kv_start = -mistake, block.kv_length = 0; }

// All but the pages is checked.
DEVICE void measure_cache(const Params &params, Spans spans, Block &block) {
  const u32 cached = cached_length(params, block.batch), end = cached + spans.keys.length;
  block.kv_start = params.cache_leftpad ? load_int(params.cache_leftpad, block.batch) : 0;
  block.kv_length = end - block.kv_start;
  Mistake mistake = leaves_rotary_tables(params, spans, block.batch) ? BAD_ROTARY_POSITION : NO_MISTAKE;
@if not key.paged then
  block.cache_row = params.cache_rows ? load_int(params.cache_rows, block.batch) : block.batch;
  if ((u32)block.cache_row >= (u32)params.cache_entries) mistake = BAD_BATCH_INDEX;
@end
  if ((u32)block.kv_start > end) mistake = BAD_LEFTPAD;
  if (end > (u32)params.kv_length) mistake = CACHE_FULL;
  if (cached > (u32)params.kv_length) mistake = BAD_CACHE_LENGTH;
  if (spans.mistake) mistake = spans.mistake;
  if (mistake) mark_mistaken(block, mistake);
}

DEVICE void find_in_cache(const Params &params, Spans spans, Block &block) {
@if key.paged then
  const bool bad_page = ${layout.may_check_late and "!params.checks_late && " or ""}global_load_word(has_bad_page(params, block.batch));
@end
  measure_cache(params, spans, block);
@if key.paged then
  if (bad_page) mark_mistaken(block, BAD_PAGE);
@end
}

@local frees_pages = key.paged and features.have.first_key
@if frees_pages then
// Engines free the pages before this key, which no row sees.
DEVICE int first_key_seen(const Params &params, Block block) {
  return key_start(params, sequence_of(params, block), 0);
}
@else
DEVICE int first_key_seen(const Params &, Block) { return 0; }
@end

// A sequence's keys from `slot` on, of which there are `left`. They belong to a row of the cache, or of the page table.
struct Keys { int owner, head, slot, left, unseen; };

DEVICE Keys key_place(const Params &params, Block block, int kv_head, int key) {
  return {block.${key.paged and "batch" or "cache_row"}, kv_head, block.kv_start + key, block.kv_length - key,
          first_key_seen(params, block) - key};
}

// Nothing here waits for the page table.
DEVICE Place slot_place(const Params &params, int owner, int head, u32 slot) {
@if key.paged then
  return {load_int(params.page_table, owner * params.page_table_stride + slot / params.page_size), head,
          int(slot % params.page_size)};
@else
  return {owner, head, int(slot)};
@end
}

// Of `count` keys in one page. Its batch is negative if none of them is wanted.
DEVICE Place look_up(const Params &params, Keys keys, int down, int count) {
  if (down >= keys.left${frees_pages and " || down + count <= keys.unseen" or ""}) return {-1, keys.head, 0};
  return slot_place(params, keys.owner, keys.head, keys.slot + down);
}

// It is negative too if the page does not exist, which only a table that changes during the call can bring about.
DEVICE Place checked(const Params &params, Place place) {
@if key.paged then
  place.batch = (u32)place.batch < (u32)params.cache_entries ? place.batch : -1;
@end
  return place;
}

DEVICE Place cache_place(const Params &params, Keys keys, int down) {
  return checked(params, look_up(params, keys, down, 1));
}
