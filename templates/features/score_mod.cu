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
@local code = Printer.new(graph, { graph.result, slope or nil }, options)
${include("mods/parts.cu", { name = "ScoreParts", code = code })}
@local of_tables = Printer.new(graph, learning, options)
@if learned[1] then

${include("mods/parts.cu", { name = "TableParts", code = of_tables })}
@end

struct ScoreMod : Feature, ScoreParts {
@if learned[1] then
  using Visit = Fragment<BLOCK_M / ${layout.score_slices}>;
@  if keeps_inputs then
  Visit inputs;
@  end
  float sums[${#learned}][Visit::ROWS];

@end
  template <class Tile> static DEVICE mod::Gaps gaps_of(Places at, int i) {
    const int r = at.base_row(Tile::row_of(i)), position = sequence_of(at.params, at.rows).position;
    const int ahead = position${key.share and " - (at.params.origin_row - at.params.origin_key)" or ""};  // of q_idx
    return {at.base_distance(r, ahead) + at.further_distance(i), at.base_distance(r) + at.further_distance(i)};
  }

  template <class Tile> DEVICE void on_scores(Places at, Tile &scores, Tile &derivatives) {
    const Params &params = at.params;
    mod::each_place<ScoreParts, Tile>(at, [&](int i, const OfBlock &block, const OfRow &row, const OfKey &key) {
      const float input = ${key.invariant and "mod::multiply_unfused" or "mod::multiply"}(scores.at[i], ${gain});
      [[maybe_unused]] const OfCell cell = of_cell(params, block, row, key, input, gaps_of<Tile>(at, i));
      scores.at[i] = ${code:name(graph.result)};
@if slope then
      // A hidden score's may be NaN, and must still give 0 with its weight.
      derivatives.at[i] *= fminf(fmaxf(${code:name(slope)}, -0x1p100f), 0x1p100f);
@end
@if keeps_inputs then
      inputs.at[i] = input;
@end
    });
@if key.pass == "backward" then
    // No mask hides the rows past the end.
    if (!row_exists(params, at.rows, Tile::SIZE * Tile::LANES / Tile::ROWS - 1))
      UNROLL for (int i = 0; i < Tile::SIZE; i++)
        if (!row_exists(params, mod::query_of<Tile>(at, i), 0)) scores.at[i] = 0.f;
@end
  }
@if learned[1] then

  static DEVICE void add_to(u64 gradients, u32 offset, float amount) {
    if (gradients && amount != 0.f) global_add_float(gradients + 4ull * offset, amount);
  }

  // Where all of a key's scores read one element, a thread adds up their shares first.
  DEVICE void on_gradient(Places at, int i, float gradient, float gain) {
    const Params &params = at.params;
    const auto block = TableParts::of_block(params, at.rows);
    const auto row = TableParts::of_row(params, block, mod::query_of<Visit>(at, i));
    const auto key = TableParts::of_key(params, block, mod::key_of<Visit>(at, i));
    const float input = ${keeps_inputs and "inputs.at[i]" or "0.f"};
    [[maybe_unused]] const auto cell = TableParts::of_cell(params, block, row, key, input, gaps_of<Visit>(at, i));
    const auto share = [&](float slope) { return gradient == 0.f ? 0.f : gradient * (1 / gain) * slope; };
    [[maybe_unused]] const int r = Visit::row_of(i), rank = Visit::rank_in_row(i);
@  for number, node in ipairs(learned) do
@    local part, amount = of_tables:part_of(node), ("share(%s)"):format(of_tables:name(slopes[node]))
@    local target = ("params.d_tables.at[%d], %s"):format(node.value, of_tables:name(node[1]))
@    if part == "block" or part == "key" then
    sums[${number - 1}][r] = (rank == 0 ? 0.f : sums[${number - 1}][r]) + ${amount};
    if (rank == Visit::SIZE / Visit::ROWS - 1) add_to(${target}, sums[${number - 1}][r]);
@    else
    add_to(${target}, ${amount});
@    end
@  end
  }
@end
};
