// ---- Lister: a CTA writes one block's list. It looks at each tile more closely, until its kind is sure ----

constexpr u32 LISTERS = ${layout.listers}, LISTING_WARPS = LISTERS / 32;

// Each thread has a tile, and what is known of it lies in shared memory.
struct Lister {
  const Params &params;
  const Block block;
  int first_key = 0;  // of thread 0's tile
  u32 whole_tiles = 0, edge_tiles = 0, numbered_tiles = 0;

  static DEVICE u32 keeps_word(u32 tile) { return word_of(LISTERS + tile); }
  static DEVICE u32 hides_word(u32 tile) { return word_of(2 * LISTERS + tile); }
  static DEVICE u32 open_word(u32 rank) { return word_of(3 * LISTERS + rank); }
  DEVICE int key_of(u32 tile) const { return first_key + tile * BLOCK_N; }

  static DEVICE void note(u32 tile, TileKind kind) {
    shared_store_word(keeps_word(tile), kind.keeps_some), shared_store_word(hides_word(tile), kind.hides_some);
  }
  static DEVICE TileKind noted() {
    cta_sync();
    return {shared_load_word(keeps_word(thread_index())) != 0, shared_load_word(hides_word(thread_index())) != 0};
  }

  // Lines up the tiles that may be of any kind, and notes `meanwhile` for them.
  static DEVICE Prefix<u32> line_up(TileKind kind, TileKind meanwhile) {
    const bool is_open = kind.keeps_some && kind.hides_some;
    const Prefix<u32> open = cta_sums<LISTERS>(u32(is_open));
    if (is_open) shared_store_word(open_word(open.before), thread_index());
    note(thread_index(), is_open ? meanwhile : kind);
    cta_sync();
    return open;
  }

  DEVICE TileKind classify_by_warps(TileKind kind) const {
    const u32 count = line_up(kind, kind).total;
    ROLLED for (u32 rank = thread_index() / 32; rank < count; rank += LISTING_WARPS) {
      const u32 tile = shared_load_word(open_word(rank));
      const TileKind found = classify_tile<32>(params, block, key_of(tile));
      if (lane_index() == 0) note(tile, found);
    }
    return noted();
  }
@local computed = features:with("computes_mask")[1]
@if computed then

  // Each warp takes a fragment at a time. Returns the entry's top byte.
  DEVICE u32 classify_by_scores(TileKind &kind) {
    const Prefix<u32> open = line_up(kind, {false, ${#features:with("mask") > 1}});
    const auto mask = ${computed.name}_bytes(params);
    ROLLED for (u32 i = thread_index() / 32; i < open.total * mask.FRAGMENTS; i += LISTING_WARPS) {
      const u32 rank = i / mask.FRAGMENTS, tile = shared_load_word(open_word(rank));
      const TileKind found = mask.save_bits(params, block, key_of(tile), i % mask.FRAGMENTS, numbered_tiles + rank);
      if (found.keeps_some) shared_store_word(keeps_word(tile), true);
      if (found.hides_some) shared_store_word(hides_word(tile), true);
    }
    const u32 number = numbered_tiles + open.before;
    const bool has_bits = kind.keeps_some && kind.hides_some && number < params.tiles_with_bits;
    numbered_tiles += open.total, kind = noted();
    return has_bits ? (number + 1) << NUMBER_SHIFT : 0;
  }
@end

  DEVICE void write_entries(TileKind kind, u32 flags) {
    constexpr u32 ONE_WHOLE = 1, ONE_EDGE = 1 << 16;
    const u64 list = list_of(params, block);
    const int key = key_of(thread_index());
    const bool whole = !kind.hides_some && is_within_range(params, block, key, BLOCK_N);
    const Prefix<u32> tiles = cta_sums<LISTERS>(!kind.keeps_some ? 0 : whole ? ONE_WHOLE : ONE_EDGE);
    const u32 whole_before = whole_tiles + tiles.before % ONE_EDGE, edges_before = edge_tiles + tiles.before / ONE_EDGE;
    flags |= kind.hides_some * PARTLY_MASKED;
@if key.pass == "forward" then
    const u32 word = whole ? 2 + whole_before : list_words(params) - 1 - edges_before;
    if (kind.keeps_some) global_store_word(list + 4 * word, key | flags);
@else
    const u32 entry = (whole_before + edges_before) * EARLIER_VISIT | kind.keeps_some * VISITED | flags;
    if (key < sequence_of(params, block).kv_length) global_store_word(list + 4 * (2 + key / BLOCK_N), entry);
@end
    whole_tiles += tiles.total % ONE_EDGE, edge_tiles += tiles.total / ONE_EDGE;
  }

  DEVICE void run() {
    ROLLED for (; first_key < sequence_of(params, block).kv_length; first_key += LISTERS * BLOCK_N) {
      TileKind kind = classify_tile<1>(params, block, key_of(thread_index()));
@if features.have.fine_mask then
      kind = classify_by_warps(kind);
@end
      const u32 number = ${computed and "classify_by_scores(kind)" or 0};
      write_entries(kind, number);
    }
    const u64 list = list_of(params, block);
    if (thread_index() == 0) global_store_word(list, whole_tiles), global_store_word(list + 4, whole_tiles + edge_tiles);
  }
};

KERNEL(LISTERS, 1) void flasht_list_tiles(ARGUMENT(Params) params) {
  await_predecessor(params);
  const u32 blocks = blocks_in(params, params.longest_q);
  Block block = sequence_at(params, cta_index() / blocks / params.list_heads);
  block.head = cta_index() / blocks % params.list_heads, block.row = cta_index() % blocks * BLOCK_M;
  if (row_exists(params, block, 0)) Lister{params, block}.run();
}
