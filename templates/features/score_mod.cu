@local Printer, graph = require("mods.printer"), require("mods.graph").read("score_mod")
@local options = { values = "params.score_mod", head_by_row = layout.packs_heads, unfused = key.invariant }
@options.share = key.share
@local nodes = graph:needed_by({ graph.result })
@local slopes = key.pass == "backward" and require("mods.derivative").of(graph) or {}
@local slope = feature.derivative and key.pass == "backward" and graph:number(0)
@local learned, learning, keeps_inputs = {}, {}, false
@for _, node in ipairs(nodes) do
@  slope = slope and node.value == "score" and slopes[node] or slope
@  if key.table_gradients and node.operation == "load" and node.type == "float" and slopes[node] then
@    learned[#learned + 1] = node
@    table.move({ node[1], slopes[node] }, 1, 2, #learning + 1, learning)
@    keeps_inputs = keeps_inputs or node.reads.score or slopes[node].reads.score
@  end
@end
@-- Unless something is added afterwards, runtime/params.c makes the last factor the softmax's scale.
@local result = not (key.alibi or key.bias) and graph.unscaled or graph.result
@local roots = { result, slope or nil }
@local code, of_tables = Printer.new(graph, roots, options), Printer.new(graph, learning, options)
@-- Far from the diagonal, a table by distance gives a whole fragment one element. Bounds on these nodes tell where.
@local bounded = false
@local all = Printer.new(graph, { graph.result, slope or graph.result, table.unpack(learning) }, options)
@for _, node in ipairs(layout.packs_heads and {} or all:nodes_in("cell")) do
@  bounded = bounded or node.operation == "load"
@    and require("mods.bounds").inputs(all, { graph.result, slope or graph.result, table.unpack(learning) }, "cell", "score")
@end
${include("mods/parts.cu", { name = "ScoreParts", code = code, bounded = false })}
@if bounded then

${include("mods/parts.cu", { name = "CellBounds", code = all, bounded = bounded })}
@end
@if learned[1] then

${include("mods/parts.cu", { name = "TableParts", code = of_tables, bounded = false })}
@end

struct ScoreMod : Feature, ScoreParts {
  bool is_even = false;  // all of the tile's cells are alike
  OfCell even_cell;
@if learned[1] then
  using Visit = Fragment<BLOCK_M / ${layout.score_slices}>;

  // A warp's shares of one element's gradient, over the visits that read no other.
  struct Run {
    u32 offset = 0;
    float sum = 0.f;

    DEVICE void end(u64 gradients) {
      UNROLL for (int lanes = 1; lanes < 32; lanes *= 2) sum += shuffle_xor(sum, lanes);
      if (lane_index() == 0) add_to(gradients, offset, sum);
      sum = 0.f;
    }
    DEVICE void add(u64 gradients, u32 to, float share) {
      if (warp_any(to != offset)) end(gradients);
      offset = to, sum += share;
    }
  };

@  if keeps_inputs then
  Visit inputs;
@  end
  float sums[${#learned}][Visit::ROWS];
  u32 offsets[${#learned}][Visit::ROWS];
  Run runs[${#learned}];
@end

  template <class Tile> static DEVICE mod::Gaps gaps_of(Places at, int i) {
    const int r = at.base_row(Tile::row_of(i)), position = sequence_of(at.params, at.rows).position;
    const int ahead = position${key.share and " - (at.params.origin_row - at.params.origin_key)" or ""};  // of q_idx
    return {at.base_distance(r, ahead) + at.further_distance(i), at.base_distance(r) + at.further_distance(i)};
  }

  template <class Parts, class Tile> static DEVICE auto cell_at(Places at, int i) {
    const auto block = Parts::of_block(at.params, at.rows);
    return Parts::of_cell(at.params, block, Parts::of_row(at.params, block, mod::query_of<Tile>(at, i)),
                          Parts::of_key(at.params, block, mod::key_of<Tile>(at, i)), gaps_of<Tile>(at, i));
  }
@if bounded then

  DEVICE void begin_tile(Places at) {
    const Block first = at.rows.down(-(at.rows.row % BLOCK_M)), last = first.down(BLOCK_M - 1);
    const bounds::Rectangle tile = {first, last, at.first_key, at.first_key + ${key.pass == "forward" and "BLOCK_N - 1" or 15}};
    const auto found = CellBounds::of_rectangle(at.params, CellBounds::of_block(at.params, at.rows), tile);
    bool varies = !row_exists(at.params, last, 0);
    UNROLL for (Bounds one : found.at) varies |= !one.is_point();
    is_even = !warp_any(varies);
    if (is_even) even_cell = cell_at<ScoreParts, Fragment<16>>(at, 0);
  }
@end

  template <bool IS_EVEN, class Tile> DEVICE void modify(Places at, Tile &scores, Tile &derivatives) {
    const Params &params = at.params;
    OfCell cell = even_cell;
    mod::each_place<ScoreParts, Tile>(at, [&](int i, const OfBlock &block, const OfRow &row, const OfKey &key) {
      const mod::Input input = {scores.at[i], ${gain}};
      if (!IS_EVEN) cell = of_cell(params, block, row, key, gaps_of<Tile>(at, i));
      [[maybe_unused]] const OfScore score = of_score(params, block, row, key, cell, input);
      scores.at[i] = ${code:name(result)};
@if slope and require("mods.derivative").is_tame(graph, slope) then
      derivatives.at[i] *= ${code:name(slope)};
@elseif slope then
      // A hidden score's may be NaN, and must still give 0 with its weight.
      derivatives.at[i] *= fminf(fmaxf(${code:name(slope)}, -0x1p100f), 0x1p100f);
@end
@if keeps_inputs then
      inputs.at[i] = input.raw;
@end
    });
  }

  template <class Tile> DEVICE void on_scores(Places at, Tile &scores, Tile &derivatives) {
@if bounded then
    if (is_even) return modify<true>(at, scores, derivatives);
@end
    modify<false>(at, scores, derivatives);
@if key.pass == "backward" and not require("mods.derivative").is_tame(graph, result) then
    // No mask hides the rows past the end, and the mod may give them NaN.
    if (!row_exists(at.params, at.rows, Tile::SIZE * Tile::LANES / Tile::ROWS - 1))
      UNROLL for (int i = 0; i < Tile::SIZE; i++)
        if (!row_exists(at.params, mod::query_of<Tile>(at, i), 0)) scores.at[i] = 0.f;
@end
  }
@if learned[1] then

  static DEVICE void add_to(u64 gradients, u32 offset, float amount) {
    if (gradients && amount != 0.f) global_add_float(gradients + 4ull * offset, amount);
  }

  // A thread adds up the shares of a key's neighbouring scores that read one element, and a warp those of a whole visit.
  template <bool IS_EVEN> DEVICE void learn(Places at, int step, const Visit &gradients, float gain) {
    const Params &params = at.params;
    const auto block = TableParts::of_block(params, at.rows);
    TableParts::OfCell cell;
    UNROLL for (int i = 8 * step; i < 8 * step + 8; i++) {
      const auto row = TableParts::of_row(params, block, mod::query_of<Visit>(at, i));
      const auto key = TableParts::of_key(params, block, mod::key_of<Visit>(at, i));
      if (!IS_EVEN || i % 8 == 0) cell = TableParts::of_cell(params, block, row, key, gaps_of<Visit>(at, IS_EVEN ? 0 : i));
      [[maybe_unused]] const auto score =
          TableParts::of_score(params, block, row, key, cell, {${keeps_inputs and "inputs.at[i]" or "0.f"}, ${gain}});
      [[maybe_unused]] const int r = Visit::row_of(i), rank = Visit::rank_in_row(i);
      const float gradient = gradients.at[i] * (1 / gain);
@  for number, node in ipairs(learned) do
@    local part = of_tables:part_of(node)
@    local by_warp = part == "block" and "true" or part == "cell" and "IS_EVEN" or "false"
      {
        const u64 table = params.d_tables.at[${node.value}];
        const u32 offset = ${of_tables:name(node[1])};
        const float slope = ${of_tables:name(slopes[node])};
        float &sum = sums[${number - 1}][r];
        const bool moves = rank > 0 && !${by_warp} && offset != offsets[${number - 1}][r];
        if (moves) add_to(table, offsets[${number - 1}][r], sum);
        sum = (rank == 0 || moves ? 0.f : sum) + (${graph.is_one(slopes[node]) and "" or "gradient == 0.f ? 0.f : "}gradient * slope);
        offsets[${number - 1}][r] = offset;
        if (!${by_warp} && rank == Visit::SIZE / Visit::ROWS - 1) add_to(table, offset, sum);
        if (${by_warp} && i == Visit::SIZE - 1) runs[${number - 1}].add(table, offset, sums[${number - 1}][0] + sum);
      }
@  end
    }
  }

  DEVICE void end_visits(const Params &params) {
@  for number, node in ipairs(learned) do
    runs[${number - 1}].end(params.d_tables.at[${node.value}]);
@  end
  }

  DEVICE void on_gradients(Places at, int step, const Visit &gradients, float gain) {
    if (is_even) learn<true>(at, step, gradients, gain);
    else learn<false>(at, step, gradients, gain);
  }
@end
};
