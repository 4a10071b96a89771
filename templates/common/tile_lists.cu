// Under an explicit mask, each block has a list of the tiles that it visits. After the two counts come the tiles that
// are wholly visible, and from the list's end backwards the others. An entry is a tile's first key, and this flag.
constexpr u32 PARTLY_MASKED = 1;

DEVICE u32 list_words(const Params &params) { return 2 + tiles_holding(params.longest_kv); }

DEVICE u64 list_of(const Params &params, Block rows) {
  const u32 head = min(rows.batch, params.list_batch - 1) * params.list_heads + min(rows.head, params.list_heads - 1);
  const u64 list = u64(head) * blocks_in(params, params.longest_q) + (u32)rows.row / BLOCK_M;
  return params.tile_lists + 4 * list * list_words(params);
}

DEVICE void read_tile_counts(const Params &params, Block &block) {
  block.whole_tiles = load_int(list_of(params, block), 0);
  block.listed_tiles = load_int(list_of(params, block), 1);
}

DEVICE u32 list_entry(const Params &params, Block rows, int tile) {
  return load_int(list_of(params, rows), tile < rows.whole_tiles ? 2 + tile : list_words(params) - 1 - (tile - rows.whole_tiles));
}

DEVICE int unsplit_first_key(const Params &params, Block rows, int tile) { return list_entry(params, rows, tile) & ~PARTLY_MASKED; }
DEVICE bool is_partly_masked(const Params &params, Block rows, int tile) { return list_entry(params, rows, tile) & PARTLY_MASKED; }

// The first whole tile visited is an edge tile too, since it is the first where every row is sure to meet a key.
DEVICE KeyTiles unsplit_tiles(const Params &params, Block rows, int) {
  if (!row_exists(params, rows, 0)) return {};
  return {rows.listed_tiles, params.scale < 0 ? 0 : max(rows.whole_tiles - 1, 0), 0};
}

DEVICE bool is_within_range(const Params &params, Block block, int first_key) {
  const Sequence sequence = sequence_of(params, block);
@if key.window or key.chunk then
  if (key_start(params, sequence, block.row + BLOCK_M - 1) > first_key) return false;
@end
  return key_limit(params, sequence, block.row) >= first_key + BLOCK_N;
}

// A CTA writes one list, and a team judges one tile at a time.
KERNEL(${layout.helper_threads}, 1) void flasht_list_tiles(ARGUMENT(Params) params) {
  take_turn_in_stream();
  constexpr u32 TEAMS = ${layout.helper_threads} / TEAM, ONE_WHOLE = 1, ONE_EDGE = 1 << 16;
  const u32 blocks = blocks_in(params, params.longest_q), team = thread_index() / TEAM;
  Block block = sequence_at(params, cta_index() / blocks / params.list_heads);
  block.head = cta_index() / blocks % params.list_heads, block.row = cta_index() % blocks * BLOCK_M;
  if (!row_exists(params, block, 0)) return;
  const u64 list = list_of(params, block);
  const bool writes = thread_index() % TEAM == 0;
  u32 whole_tiles = 0, edge_tiles = 0;
  ROLLED for (int keys = 0; keys < sequence_of(params, block).kv_length; keys += TEAMS * BLOCK_N) {
    const int first_key = keys + team * BLOCK_N;
    const Verdict verdict = judge_tile(params, block, first_key);
    const bool whole = !verdict.hides_some && is_within_range(params, block, first_key);
    if (writes) shared_store_word(shared_base() + 4 * team, !verdict.keeps_some ? 0 : whole ? ONE_WHOLE : ONE_EDGE);
    cta_sync();
    u32 before = 0, total = 0;
    for (u32 other = 0; other < TEAMS; other++) {
      before = other == team ? total : before;
      total += shared_load_word(shared_base() + 4 * other);
    }
    const u32 word = whole ? 2 + whole_tiles + before % ONE_EDGE : list_words(params) - 1 - edge_tiles - before / ONE_EDGE;
    if (writes && verdict.keeps_some) global_store_word(list + 4 * word, first_key | verdict.hides_some * PARTLY_MASKED);
    whole_tiles += total % ONE_EDGE, edge_tiles += total / ONE_EDGE;
    cta_sync();
  }
  if (thread_index() == 0) global_store_word(list, whole_tiles), global_store_word(list + 4, whole_tiles + edge_tiles);
}
