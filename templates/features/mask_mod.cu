@local bounds, graph = require("mods.bounds"), require("mods.graph").read("mask_mod")
@local options = { values = "params.mask_mod", head_by_row = layout.packs_heads, share = key.share, unfused = true }
@local code, results = require("mods.printer").new(graph, { graph.result }, options), { graph.result }
@local forward = key.pass == "forward"
${include("mods/parts.cu", { name = "MaskParts", code = code, bounded = results })}

// The kernel that lists tiles computes a bit for each score of those that are partly hidden, once for all the heads that
// share the list. The main kernel computes only the bits that there was no room for.
struct MaskMod : MaskParts {
  static constexpr int FRAGMENTS = ${forward and "BLOCK_M" or "BLOCK_N"} / Layout::WARP_ROWS;  // in a tile
  static constexpr int COLUMNS = ${forward and "BLOCK_N" or "BLOCK_M"}, SCORES = Fragment<COLUMNS>::SIZE;  // a thread's
  static constexpr int WORDS = (SCORES + 31) / 32, SPREAD = Layout::LANES / Layout::ROWS;  // columns for each score

  static DEVICE bool keeps(const Params &params, const OfBlock &block, const OfRow &row, const OfKey &key) {
    [[maybe_unused]] const OfCell cell = of_cell(params, block, row, key);
    return ${code:name(graph.result)};
  }

@for _, part in ipairs({ "row", "key" }) do
@  local type_name = "Of" .. part:gsub("^.", string.upper)
  static DEVICE ${type_name} of_lane(${type_name} ${part}, u32 lane) {
@  for _, node in ipairs(bounds.inputs(code, results, part, "cell")) do
    ${code:name(node)} = mod::of_lane(${code:name(node)}, lane);
@  end
    return ${part};
  }
@end

  // Sets a bit for each of a thread's scores in a fragment that is hidden. The warp's lanes share out the columns' parts.
  template <int WIDTH> static DEVICE void compute_bits(const Params &params, Block rows, int first_key, u32 *words) {
    constexpr int IN_A_WORD = 32 * SPREAD;
    const OfBlock block = of_block(params, rows);
    const int last_key = sequence_of(params, rows).kv_length - 1;
    const auto row = [&](int down) { return of_row(params, block, nearest_query(params, rows, down)); };
    const auto key = [&](int across) { return of_key(params, block, min(first_key + across, last_key)); };
@if forward then
    // Each part is compiled only once, which shortens a new mod's first call.
    constexpr int COUNT = (WIDTH + IN_A_WORD - 1) / IN_A_WORD;
    const u32 lane = shuffle_xor(lane_index(), 0);  // so that nothing here is computed before the main loop, and held
    const OfRow own = row(lane);
    OfRow held[Layout::ROWS];
    UNROLL for (int r = 0; r < Layout::ROWS; r++) held[r] = of_lane(own, lane / Layout::LANES + Layout::row_gap(r));
    UNROLL for (int i = 0; i < COUNT; i++) words[i] = 0;
    ROLLED for (int round = 0; round < 2 * COUNT; round++) {  // each word's even columns, and then its odd ones
      const int first = round / 2 * IN_A_WORD;
      const OfKey spread = key(first + 2 * lane + round % 2);
      u32 bits = 0;
      ROLLED for (int column = 0; column < min(WIDTH - first, IN_A_WORD); column += 2 * Layout::LANES) {
        const OfKey passing = of_lane(spread, column / 2 + lane % Layout::LANES);
        UNROLL for (int r = 0; r < Layout::ROWS; r++)
          bits |= !keeps(params, block, held[r], passing) << Layout::index_of(r, 0) << column / SPREAD;
      }
      UNROLL for (int i = 0; i < COUNT; i++) words[i] |= i == round / 2 ? bits << round % 2 : 0;
    }
@else
    // Unrolled, since the forward pass's shorter form slows this pass's main loop.
    OfKey held[Layout::ROWS];
    UNROLL for (int r = 0; r < Layout::ROWS; r++) held[r] = key(Layout::lane_row(r));
    UNROLL for (int first = 0; first < WIDTH; first += IN_A_WORD) {
      u32 &word = words[first / IN_A_WORD] = 0;
      const OfRow spread[2] = {row(first + 2 * lane_index()), row(first + 2 * lane_index() + 1)};
      ROLLED for (int column = 0; column < min(WIDTH - first, IN_A_WORD); column += 2 * Layout::LANES) {
        u32 bits = 0;
        UNROLL for (int j = 0; j < 2; j++) {
          const OfRow passing = of_lane(spread[j], (column + Layout::lane_column()) / 2);
          UNROLL for (int r = 0; r < Layout::ROWS; r++)
            bits |= !keeps(params, block, passing, held[r]) << Layout::index_of(r, j);
        }
        word |= bits << column / SPREAD;
      }
    }
@end
  }

  static DEVICE u64 bits_address(const Params &params, Block rows, u32 number, u32 fragment, u32 word) {
    return list_of(params, rows) + 4 * list_words(params) +
           (number * BITS_BYTES + 4 * (32 * (fragment * WORDS + word) + lane_index()));
  }

  DEVICE TileKind save_bits(const Params &params, Block rows, int first_key, u32 fragment, u32 number) const {
    u32 words[WORDS];
    compute_bits<COLUMNS>(params, ${forward and "rows.down(Layout::WARP_ROWS * fragment), first_key" or "rows, first_key + 16 * fragment"}, words);
    TileKind kind = {};
    UNROLL for (int i = 0; i < WORDS; i++) {
      if (number < params.tiles_with_bits) global_store_word(bits_address(params, rows, number, fragment, i), words[i]);
      kind.keeps_some |= words[i] != ~0u >> max(32 * (i + 1) - SCORES, 0), kind.hides_some |= words[i] != 0;
    }
    return {warp_any(kind.keeps_some), warp_any(kind.hides_some)};
  }

  template <class At, class Tile> DEVICE void hide(At at, Tile &scores) const {
    u32 words[(Tile::SIZE + 31) / 32];
    const u32 number = (at.entry >> NUMBER_SHIFT) - 1, row = (u32)at.rows.row % BLOCK_M;
    if (number < at.params.tiles_with_bits) {
      const u32 fragment = ${forward and "row" or "(u32)at.first_key % BLOCK_N"} / Layout::WARP_ROWS;
      const u32 skipped = ${forward and 0 or "row / 2"};
      const auto word = [&](u32 i) { return global_load_word(bits_address(at.params, at.rows, number, fragment, i)); };
      constexpr bool STRADDLES = Tile::SIZE < SCORES && 32 % Tile::SIZE != 0;
      UNROLL for (int i = 0; i < (Tile::SIZE + 31) / 32; i++)
        words[i] = (word(skipped / 32 + i) | (STRADDLES ? u64(word(WORDS - 1)) << 32 : 0)) >> skipped % 32;
    } else {
      compute_bits<SPREAD * Tile::SIZE>(at.params, at.rows, at.first_key, words);
    }
    UNROLL for (int i = 0; i < Tile::SIZE; i++)
      if (words[i / 32] >> i % 32 & 1) scores.at[i] = -infinity();
  }

  // What depends on the row or on the key alone has exact bounds, and the rest follows from those.
  static DEVICE Bounds bounds_on(const Params &params, const OfBlock &block, Block rows, int first_key, int last_key) {
@for _, node in ipairs(bounds.inputs(code, results, "block", "cell")) do
    const Bounds x${node.id} = ${bounds.on_rectangle(code, node)};
@end
@for _, loop in ipairs({
@  { "row", "BLOCK_M", "OfRow row = of_row(params, block, nearest_query(params, rows, place))" },
@  { "key", "BLOCK_N", "OfKey key = of_key(params, block, min(first_key + place, last_key))" },
@}) do
@  local inputs = bounds.inputs(code, results, loop[1], "cell")
@  for _, node in ipairs(inputs) do
    Bounds x${node.id};
@  end
    ROLLED for (int place = lane_index(); place < ${loop[2]}; place += 32) {
      [[maybe_unused]] const ${loop[3]};
@  for _, node in ipairs(inputs) do
      x${node.id}.include(${code:name(node)});
@  end
    }
@  for _, node in ipairs(inputs) do
    x${node.id} = bounds::of_${node.type}(x${node.id}.over_warp());
@  end
@end
@for _, node in ipairs(code:nodes_in("cell")) do
    const Bounds x${node.id} = ${bounds.expression(code, node)};
@end
    return x${graph.result.id};
  }

  template <u32 TEAM> DEVICE TileKind classify(const Params &params, Block rows, int first_key, int last_key) const {
    const OfBlock block = of_block(params, rows);
    Block first = query_at(params, rows, 0), last = nearest_query(params, rows, BLOCK_M - 1);
    first.head = rows.head * rows_per_token(params), last.head = first.head + rows_per_token(params) - 1;
    const Bounds kept = TEAM == 1 ? of_rectangle(params, block, {first, last, first_key, last_key}).at[0]
                                  : bounds_on(params, block, rows, first_key, last_key);
    return {kept.high != 0, kept.low == 0};
  }
};
