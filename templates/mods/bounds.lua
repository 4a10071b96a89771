-- Prints how bounds pass through a mask's nodes. bounds.cu has the arithmetic.
local bounds = {}

local HAS_RULE = {}
for name in ([[add negate subtract multiply divide quotient remainder minimum maximum absolute floor sqrt less at_most
  equal where]]):gmatch("%S+") do
  HAS_RULE[name] = true
end

---@param node Node
---@return boolean
local function has_rule(node)
  local operation = node.operation
  if operation == "cast" then
    return node.type ~= "bool" and node[1].type ~= "float"
  end
  return HAS_RULE[operation]
    or node.type == "bool" and (operation == "bit_and" or operation == "bit_or" or operation == "invert")
end

---@param code Printer
---@param result Node
---@param part string
---@return Node[] those of the part whose bounds the cells need
function bounds.inputs(code, result, part)
  local is_input, inputs = { [result] = true }, {}
  for _, node in ipairs(code:nodes_in("cell")) do
    for _, operand in ipairs(node) do
      is_input[operand] = true
    end
  end
  for _, node in ipairs(code.nodes) do
    inputs[#inputs + 1] = is_input[node] and code:part_of(node) == part and node or nil
  end
  return inputs
end

---Any operation is exact where each operand has one value.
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
  local wide = ("%s ? bounds::%s(%s)\n  : "):format(all(".is_known()"), node.operation, table.concat(names, ", "))
  return ("bounds::of_%s(\n  %s ? bounds::point(%s)\n  : %sbounds::unknown())")
    :format(node.type, all(".is_point()"), exact, has_rule(node) and wide or "")
end

return bounds
