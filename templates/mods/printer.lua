-- Prints a mod's nodes as CUDA. Each goes into the outermost of five parts that has all that it depends on: what is the
-- same for a whole `block`, what belongs to a `row`, a `key` or a `cell` where they meet, and what needs the `score`.

---@class Printer
---@field values string the parameter with the mod's tables and numbers
---@field graph Graph
---@field nodes Node[]
---@field head_by_row boolean? a block's rows differ in their head
---@field share boolean? places count from an origin
---@field unfused boolean? every kernel must round alike, so no product may fuse with a sum
local Printer = {}
Printer.__index = Printer

Printer.TYPES = { bool = "bool", int = "int", long = "i64", float = "float" }

local VARIABLES = {
  b = "query.batch", h = "query.head", q_idx = "query.row", kv_idx = "kv_idx",
  position = "query.row + sequence_of(params, query).position",
  q_length = "sequence_of(params, query).q_length", kv_length = "sequence_of(params, query).kv_length",
}
local GAPS = { index_gap = "gaps.of_index", position_gap = "gaps.of_position" }
local ORIGINS = { b = "batch", h = "head", q_idx = "row", kv_idx = "key", position = "key" }

---@param graph Graph
---@param roots Node[]
---@param options {values: string, head_by_row: boolean?, share: boolean?, unfused: boolean?}
---@return Printer
function Printer.new(graph, roots, options)
  local printer = { values = options.values, head_by_row = options.head_by_row, unfused = options.unfused }
  printer.graph, printer.nodes, printer.share = graph, graph:needed_by(roots), options.share
  return setmetatable(printer, Printer)
end

---@param node Node
---@return "block"|"row"|"key"|"cell"|"score"
function Printer:part_of(node)
  local reads = node.reads
  local by_row = reads.q_idx or reads.position or reads.h and self.head_by_row
  local by_cell = reads.index_gap or reads.position_gap or by_row and reads.kv_idx
  return reads.score and "score" or by_cell and "cell" or by_row and "row" or reads.kv_idx and "key" or "block"
end

---@param part string
---@return Node[]
function Printer:nodes_in(part)
  local found = {}
  for _, node in ipairs(self.nodes) do
    found[#found + 1] = node.operation ~= "literal" and self:part_of(node) == part and node or nil
  end
  return found
end

---Floats are printed by their bits, since the application's locale may have a decimal comma.
---@param node Node
---@return string
local function literal(node)
  if node.type ~= "float" then
    return ({ bool = "bool(%d)", int = "%d", long = "%dll" })[node.type]:format(node.value)
  end
  local whole = math.tointeger(node.value)
  return whole and ("%d.f"):format(whole) or ("bits_to_float(0x%x)"):format((("I4"):unpack(("f"):pack(node.value))))
end

---@param node Node
---@return string
function Printer:name(node)
  return node.operation == "literal" and literal(node) or ("%s.x%d"):format(self:part_of(node), node.id)
end

---@param name string
---@return string its value at `query` and `kv_idx`
function Printer:variable(name)
  local minuend = ({ index_gap = "q_idx", position_gap = "position" })[name]
  if minuend then
    return ("%s - (%s)"):format(self:variable(minuend), self:variable("kv_idx"))
  end
  return VARIABLES[name] .. (self.share and ORIGINS[name] and " + params.origin_" .. ORIGINS[name] or "")
end

---@param node Node
---@param name (fun(operand: Node): string)? in place of the usual names
---@return string
function Printer:expression(node, name)
  local operation, value, operands = node.operation, node.value, {}
  for place, operand in ipairs(node) do
    operands[place] = name and name(operand) or self:name(operand)
  end
  local list = table.concat(operands, ", ")
  if operation == "variable" then
    local score = ("mod::multiply%s(input.raw, input.gain)"):format(self.unfused and "_unfused" or "")
    return value == "score" and score or GAPS[value] or self:variable(value)
  elseif operation == "scalar" then
    return ("%s.%s[%d]"):format(self.values, node.type == "float" and "floats" or "integers", value)
  elseif operation == "size" then
    return ("%s.tables[%d].sizes[%d]"):format(self.values, value // 4, value % 4)
  elseif operation == "load" then
    return ("mod::load_%s(%s.tables[%d].address, %s)"):format(node.element, self.values, value, list)
  elseif operation == "cast" then
    return ("mod::cast<%s>(%s)"):format(Printer.TYPES[node.type], list)
  end
  for side = 1, operation == "multiply" and not self.unfused and 2 or 0 do
    if node[side].value == "score" and self:part_of(node[3 - side]) == "block" then
      return ("input.raw * (input.gain * %s)"):format(operands[3 - side])
    end
  end
  local is_unfused = operation == "multiply" and node.type == "float" and self.unfused
  return ("mod::%s(%s)"):format(is_unfused and "multiply_unfused" or operation, list)
end

return Printer
