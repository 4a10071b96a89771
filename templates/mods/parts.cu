@-- A struct `name` that computes the nodes of the printer `code`, part by part.
struct ${name} {
@for index, row in ipairs({
@  { "block", "Block query" },
@  { "row", "const OfBlock &block, Block query" },
@  { "key", "const OfBlock &block, int kv_idx" },
@  { "cell", "const OfBlock &block, const OfRow &row, const OfKey &key,\n    float score = 0.f, mod::Gaps gaps = {}" },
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
};
