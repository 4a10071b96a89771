@if key.pass == "forward" then
// Under a byte mask, each block has a list of the tiles that it visits. After the two counts come the tiles that
// are wholly visible, and from the list's end backwards the others. An entry is a tile's first key, and this flag.
constexpr u32 PARTLY_MASKED = 1;
@else
// Under a byte mask, each block has an entry for every tile, after two counts: these flags, and how many tiles
// before it are visited.
constexpr u32 PARTLY_MASKED = 1, VISITED = 2, EARLIER_VISIT = 4;
@end

DEVICE u32 list_words(const Params &params) { return 2 + tiles_holding(params.longest_kv); }

DEVICE u64 list_of(const Params &params, Block rows) {
  const u32 head = min(rows.batch, params.list_batch - 1) * params.list_heads + min(rows.head, params.list_heads - 1);
  const u64 list = u64(head) * blocks_in(params, params.longest_q) + (u32)rows.row / BLOCK_M;
  return params.tile_lists + 4 * list * list_words(params);
}

// A CTA writes one list, and a team classifies one tile at a time.
KERNEL(${layout.helper_threads}, 1) void flasht_list_tiles(ARGUMENT(Params) params) {
  await_predecessor(params);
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
    const TileKind kind = classify_tile(params, block, first_key);
    const bool whole = !kind.hides_some && is_within_range(params, block, first_key, BLOCK_N);
    if (writes) shared_store_word(shared_base() + 4 * team, !kind.keeps_some ? 0 : whole ? ONE_WHOLE : ONE_EDGE);
    cta_sync();
    u32 before = 0, total = 0;
    for (u32 other = 0; other < TEAMS; other++) {
      before = other == team ? total : before;
      total += shared_load_word(shared_base() + 4 * other);
    }
    const u32 whole_before = whole_tiles + before % ONE_EDGE, edges_before = edge_tiles + before / ONE_EDGE;
    const u32 flag = kind.hides_some * PARTLY_MASKED;
@if key.pass == "forward" then
    const u32 word = whole ? 2 + whole_before : list_words(params) - 1 - edges_before;
    if (writes && kind.keeps_some) global_store_word(list + 4 * word, first_key | flag);
@else
    const u32 entry = (whole_before + edges_before) * EARLIER_VISIT | kind.keeps_some * VISITED | flag;
    if (writes && first_key < sequence_of(params, block).kv_length)
      global_store_word(list + 4 * (2 + first_key / BLOCK_N), entry);
@end
    whole_tiles += total % ONE_EDGE, edge_tiles += total / ONE_EDGE;
    cta_sync();
  }
  if (thread_index() == 0) global_store_word(list, whole_tiles), global_store_word(list + 4, whole_tiles + edge_tiles);
}
