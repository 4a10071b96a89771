-- Prints how bounds pass through a mask's nodes. bounds.cu has the arithmetic.
local bounds = {}

-- A tight rule gives one value where each operand has one, and any divisor is positive. A loose one may not.
local RULES = {}
for kind, names in pairs({
  tight = "add negate subtract multiply quotient remainder minimum maximum absolute floor less at_most equal where",
  loose = "divide sqrt index log log2",
}) do
  for name in names:gmatch("%S+") do
    RULES[name] = kind
  end
end

---@param node Node
---@return "tight"|"loose"|nil
local function rule_kind(node)
  local operation = node.operation
  if operation == "cast" then
    return node.type ~= "bool" and "loose" or nil
  end
  local is_logical = node.type == "bool" and (operation == "bit_and" or operation == "bit_or" or operation == "invert")
  return is_logical and "tight" or RULES[operation]
end

---@param code Printer
---@param results Node[]
---@param part string
---@param user string another part
---@return Node[] those of the part that are results, or operands in the other
function bounds.inputs(code, results, part, user)
  local is_input, inputs = {}, {}
  for _, node in ipairs(results) do
    is_input[node] = true
  end
  for _, node in ipairs(code:nodes_in(user)) do
    for _, operand in ipairs(node) do
      is_input[operand] = true
    end
  end
  for _, node in ipairs(code.nodes) do
    inputs[#inputs + 1] = is_input[node] and code:part_of(node) == part and node or nil
  end
  return inputs
end

---Any operation is exact where each operand has one value. Under a tight rule, that case would only slow the compiler.
---@param code Printer
---@param node Node
---@return string
function bounds.expression(code, node)
  local names = {}
  for place, operand in ipairs(node) do
    names[place] = "x" .. operand.id
  end
  local function all(test)
    return table.concat(names, test .. " && ") .. test
  end
  local exact = code:expression(node, function(operand)
    return ("%s(x%d.low)"):format(code.TYPES[operand.type], operand.id)
  end)
  local rule = node.operation == "cast" and node[1].type == "float" and "truncate" or node.operation
  local at_points = ("%s ? bounds::point(%s)\n  : "):format(all(".is_point()"), exact)
  local by_rule = ("%s ? bounds::%s(%s)\n  : "):format(all(".is_known()"), rule, table.concat(names, ", "))
  return ("bounds::of_%s(\n  %s%sbounds::unknown())")
    :format(node.type, rule_kind(node) ~= "tight" and at_points or "", rule_kind(node) and by_rule or "")
end

---@param code Printer
---@param results Node[]
---@return Node[] those, and what their bounds follow from
function bounds.needed(code, results)
  return code.graph:needed_by(results, function(node)
    return code:part_of(node) == "block"
  end)
end

---@param code Printer
---@param node Node
---@return string
function bounds.on_rectangle(code, node)
  if code:part_of(node) == "block" then
    return ("bounds::of_%s(bounds::point(%s))"):format(node.type, code:name(node))
  elseif node.operation == "variable" then
    return ("rectangle.over([&](Block query, int kv_idx) { return %s; })"):format(code:variable(node.value))
  end
  return bounds.expression(code, node)
end

return bounds
