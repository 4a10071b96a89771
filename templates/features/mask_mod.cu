@local bounds, graph = require("mods.bounds"), require("mods.graph").read("mask_mod")
@local options = { values = "params.mask_mod", head_by_row = layout.packs_heads, share = key.share, unfused = true }
@local code = require("mods.printer").new(graph, { graph.result }, options)
${include("mods/bounds.cu")}

${include("mods/parts.cu", { name = "MaskParts", code = code })}

struct MaskMod : MaskParts {
  static DEVICE bool keeps(const Params &params, const OfBlock &block, const OfRow &row, const OfKey &key) {
    [[maybe_unused]] const OfCell cell = of_cell(params, block, row, key);
    return ${code:name(graph.result)};
  }

  template <class At, class Tile> DEVICE void hide(At at, Tile &scores) const {
    mod::each_place<MaskParts, Tile>(at, [&](int i, const OfBlock &block, const OfRow &row, const OfKey &key) {
      if (!keeps(at.params, block, row, key)) scores.at[i] = -infinity();
    });
  }

  // What depends on the row or on the key alone has exact bounds, and the rest follows from those.
  static DEVICE Bounds bounds_on(const Params &params, const OfBlock &block, Block rows, int first_key, int last_key) {
@for _, node in ipairs(bounds.inputs(code, graph.result, "block")) do
    const Bounds x${node.id} = bounds::of_${node.type}(bounds::point(${code:name(node)}));
@end
@for _, loop in ipairs({
@  { "row", "BLOCK_M", "OfRow row = of_row(params, block, nearest_query(params, rows, place))" },
@  { "key", "BLOCK_N", "OfKey key = of_key(params, block, min(first_key + place, last_key))" },
@}) do
@  local inputs = bounds.inputs(code, graph.result, loop[1])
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

  // Where the bounds leave it open, the warp tests scores until it has met both kinds.
  template <u32 TEAM> DEVICE TileKind classify(const Params &params, Block rows, int first_key, int last_key) const {
    static_assert(TEAM == 32);
    const OfBlock block = of_block(params, rows);
    const Bounds kept = bounds_on(params, block, rows, first_key, last_key);
    if (kept.is_point()) return {kept.low == 1, kept.low == 0};
    TileKind kind = {};
    ROLLED for (int down = 0; down < BLOCK_M && row_exists(params, rows, down); down++) {
      const OfRow row = of_row(params, block, query_at(params, rows, down));
      ROLLED for (int key = first_key + lane_index(); key <= last_key; key += 32) {
        const bool is_kept = keeps(params, block, row, of_key(params, block, key));
        kind.keeps_some |= is_kept, kind.hides_some |= !is_kept;
      }
      kind = {warp_any(kind.keeps_some), warp_any(kind.hides_some)};
      if (kind.keeps_some && kind.hides_some) break;
    }
    return kind;
  }
};
