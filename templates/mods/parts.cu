@-- A struct `name` that computes the nodes of the printer `code`, part by part, and perhaps bounds on the nodes `bounded`.
struct ${name} {
@for index, row in ipairs({
@  { "block", "Block query" },
@  { "row", "const OfBlock &block, Block query" },
@  { "key", "const OfBlock &block, int kv_idx" },
@  { "cell", "const OfBlock &block, const OfRow &row, const OfKey &key, mod::Gaps gaps = {}" },
@  { "score", "const OfBlock &block, const OfRow &row, const OfKey &key,\n    const OfCell &cell, mod::Input input" },
@}) do
@  local part, nodes = row[1], code:nodes_in(row[1])
@  local type_name = "Of" .. part:gsub("^.", string.upper)
@  if index > 1 then

@  end
  struct ${type_name} {
@  for _, node in ipairs(nodes) do
    ${code.TYPES[node.type]} x${node.id};
@  end
  };
  static DEVICE ${type_name} of_${part}(const Params &params, ${row[2]}) {
    ${type_name} ${part} = {};
@  for _, node in ipairs(nodes) do
    ${code:name(node)} = ${code:expression(node)};
@  end
    return ${part};
  }
@end
@if bounded then
@  local bounds = require("mods.bounds")

  // On a rectangle of scores, from its corners alone.
  struct OfRectangle { Bounds at[${#bounded}]; };
  static DEVICE OfRectangle of_rectangle(const Params &params, const OfBlock &block, bounds::Rectangle rectangle) {
@  for _, node in ipairs(bounds.needed(code, bounded)) do
    const Bounds x${node.id} = ${bounds.on_rectangle(code, node)};
@  end
@  local names = {}
@  for place, node in ipairs(bounded) do names[place] = "x" .. node.id end
    return {{${table.concat(names, ", ")}}};
  }
@end
};
