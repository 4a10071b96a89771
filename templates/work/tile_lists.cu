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
@if layout.bits_bytes then

// A list is followed by the bits of some of its tiles, one for each score. An entry's top byte has 1 + their number.
constexpr u32 BITS_BYTES = ${layout.bits_bytes}, NUMBER_SHIFT = 24;
DEVICE u64 list_bytes(const Params &params) { return 4 * list_words(params) + params.tiles_with_bits * BITS_BYTES; }
DEVICE u32 without_number(u32 entry) { return entry % (1 << NUMBER_SHIFT); }
@else
DEVICE u64 list_bytes(const Params &params) { return 4ull * list_words(params); }
DEVICE u32 without_number(u32 entry) { return entry; }
@end

DEVICE u64 list_of(const Params &params, Block rows) {
  const u32 head = min(rows.batch, params.list_batch - 1) * params.list_heads + min(rows.head, params.list_heads - 1);
  const u64 list = u64(head) * blocks_in(params, params.longest_q) + (u32)rows.row / BLOCK_M;
  return params.tile_lists + list * list_bytes(params);
}
