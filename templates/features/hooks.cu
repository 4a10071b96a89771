@local forward = key.pass == "forward"
// ---- Features: what happens to scores, weights and results beyond plain attention ----

@if forward then
// A row whose keys have all been seen. Its output is still to be multiplied by `factor`.
struct Result {
  int head;
  u64 index;  // as in the LSE
  bool exists;
  float factor, lse;
};

@end
// The hooks, in the order of their calls. A feature's struct hides those that it needs, and may take
// Places for Where.
struct Feature {
@if forward then
  DEVICE void begin_block(const Params &, Block rows) {}
@end
  // Before the scores are there.
  DEVICE void begin_tile(Where) {}
  // A modifier takes over the scale that reaches it, and params.scale is what remains after them all.
  template <class Tile> DEVICE void on_scores(Where, Tile &scores, Tile &derivatives) const {}
@if forward then
  // After the masks, on a tile that may have them.
  DEVICE void on_edge(Where, Scores &scores) const {}
  // A factor for each row's scores, which costs nothing because it joins the softmax's own.
  DEVICE void on_gain(Where, PerRow &gain) const {}
  template <class Sums> DEVICE void on_output(Where, Sums &output) const {}
  DEVICE void on_weights(Where, Weights &weights) const {}
  // This one may come after the next block has begun, or in another kernel, so it must not use the struct's state.
  DEVICE void on_result(const Params &, Result &row) const {}
@else
  // For the 16 rows of one step.
  template <class... Tiles> DEVICE void zero_dropped(Where, int step, Tiles &...tiles) const {}
  // dS, times `gain`, likewise.
  template <class Tile> DEVICE void on_gradients(Where, int step, const Tile &gradients, float gain) const {}
  DEVICE void end_visits(const Params &) const {}

  // In the kernel before. A row's shares of a head's gradient are added up for each warp, and kept in its slot.
  template <class Join> DEVICE void extra_logits(const Params &, int head, Join join) const {}
  DEVICE void on_delta(const Params &, int head, float lse, float delta, float &share) const {}
  // In some CTAs of the kernel after, once the main one has ended.
  DEVICE void finish(const Params &, u32 cta, u32 ctas) const {}
@end
};
@local members, gain = {}, "params.bias_gain"
@for _, feature in ipairs(features.on) do
@  if feature.hooks or feature.score then
@    local type_name = ("_" .. feature.name):gsub("_(%w)", string.upper)
@    members[#members + 1] = { type = type_name, name = feature.name }

${include(feature.hooks or "features/score.cu", { feature = feature, type_name = type_name, gain = gain })}
@    gain = feature.adds and "1.f" or gain
@  end
@end

struct Features {
@for _, member in ipairs(members) do
  ${member.type} ${member.name};
@end
@local own_hooks = forward
@  and { "begin_block", "on_edge", "on_gain", "on_output", "on_weights", "on_result" }
@  or { "zero_dropped", "on_gradients", "end_visits", "extra_logits", "on_delta", "finish" }
@for _, hook in ipairs({ "begin_tile", "on_scores", table.unpack(own_hooks) }) do
@  local calls = ""
@  for _, member in ipairs(members) do
@    calls = ("%s %s.%s(all...);"):format(calls, member.name, hook)
@  end
  template <class... All> DEVICE void ${hook}(All &&...all) {${calls} }
@end

  // Returns the derivatives of the new scores by the old.
  template <class Tile> DEVICE Tile modify(Where at, Tile &scores) {
    Tile derivatives = Tile::all(1.f);
    on_scores(at, scores, derivatives);
    return derivatives;
  }
};

@local gains = {}
@for index, feature in ipairs(features:with("weight_gain")) do
@  gains[index] = feature.weight_gain
@end
// What the weights that are not dropped must be multiplied by.
DEVICE float weight_gain(const Params &params) { return ${gains[1] and table.concat(gains, " * ") or "1.f"}; }
