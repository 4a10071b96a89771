@-- The hooks of a feature that is an expression for the score.
@-- A forward block of one head loads its numbers once. A backward visit is a single tile.
@local per_head, by_row = feature.per_head or {}, layout.packs_heads
@local held = key.pass == "forward" and not by_row
@local function uses(name)
@  return feature.score:find("%f[%w_]" .. name .. "%f[^%w_]")
@end
struct ${type_name} : Feature {
@for _, number in ipairs(per_head) do
  static DEVICE float ${number.name}_of(const Params &params, Block query) {
    return ${number.value};
  }
@  if held then
  float ${number.name} = 0.f;
@  end

@end
@if held and #per_head > 0 then
  DEVICE void begin_block(const Params &params, Block rows) {
@  for _, number in ipairs(per_head) do
    ${number.name} = ${number.name}_of(params, rows);
@  end
  }

@end
@local where = uses("distance") and "Places" or "Where"
  template <class Tile> DEVICE void on_scores(${where} at, Tile &scores, Tile &derivatives) const {
    [[maybe_unused]] const Params &params = at.params;
@for _, number in ipairs(held and {} or per_head) do
@  if by_row then
    const PerRow each_${number.name} =
        per_row([&](int r) { return ${number.name}_of(params, query_at(params, at.rows, Tile::lane_row(r))); });
@  else
    const float ${number.name} = ${number.name}_of(params, at.rows);
@  end
@end
@if uses("distance") then
    const PerRow bases = per_row([&](int r) { return at.base_distance(r); });
@end
    UNROLL for (int i = 0; i < Tile::SIZE; i++) {
      float &score = scores.at[i];
@for _, number in ipairs(by_row and per_head or {}) do
      const float ${number.name} = each_${number.name}.at[Tile::row_of(i)];
@end
@if uses("distance") then
      const float distance = bases.at[at.base_row(Tile::row_of(i))] + at.further_distance(i);
@end
@if uses("gain") then
      const float gain = ${gain};
@end
      score = ${feature.score};
@if feature.derivative then
      derivatives.at[i] *= ${feature.derivative};
@end
    }
  }
};
