-- A mod's operations, as a graph that the templates can extend.

---@alias ModType "bool"|"int"|"long"|"float"

---@class Node
---@field operation string
---@field type ModType
---@field value (number|string)? a literal, a variable's name, or the number of a scalar, a table or an axis
---@field element string? the type that a table holds
---@field id integer
---@field reads table<string, boolean> the variables that it depends on
---@field [integer] Node its operands

---@class Graph
---@field nodes Node[] each after its operands
---@field known table<string, Node>
---@field result Node
---@field unscaled Node? the result without its last factor, where that is a plain number
local Graph = {}
Graph.__index = Graph

---Equal nodes are kept once.
---@param fields table those of a Node, but for `id` and `reads`
---@return Node
function Graph:add(fields)
  local name, reads = ("%s %s %q"):format(fields.operation, fields.type, fields.value), {}
  for _, operand in ipairs(fields) do
    name = name .. " " .. operand.id
    for variable in pairs(operand.reads) do
      reads[variable] = true
    end
  end
  if fields.operation == "variable" then
    reads[fields.value] = true
  end
  if not self.known[name] then
    fields.id, fields.reads = #self.nodes + 1, reads
    self.nodes[fields.id], self.known[name] = fields, fields
  end
  return self.known[name]
end

---@param value number
---@return Node
function Graph:number(value)
  return self:add({ operation = "literal", type = "float", value = value + 0.0 })
end

---@param node Node
---@return boolean
function Graph.is_one(node)
  return node.operation == "literal" and node.value == 1
end

local COMPARES = { less = true, at_most = true, equal = true }

---The result has the type of the last operand, unless the operation compares.
---@param operation string
---@param ... Node
---@return Node
function Graph:apply(operation, ...)
  local operands = { ... }
  if operation == "multiply" and (Graph.is_one(operands[1]) or Graph.is_one(operands[2])) then
    return Graph.is_one(operands[1]) and operands[2] or operands[1]
  end
  for side = 1, operation == "multiply" and operands[1].type == "float" and 2 or 0 do
    local factor, product = operands[side], operands[3 - side]
    for inner = 1, not next(factor.reads) and product.operation == "multiply" and 2 or 0 do
      if not next(product[inner].reads) and next(product.reads) then -- the constants then multiply each other, once
        return self:apply("multiply", product[3 - inner], self:apply("multiply", product[inner], factor))
      end
    end
  end
  return self:add({ operation = operation, type = COMPARES[operation] and "bool" or operands[#operands].type, ... })
end

---A read becomes steps that each depend on fewer variables, so that most are taken once for many scores.
---@param read table
---@return Node
function Graph:add_read(read)
  local offset
  for axis, index in ipairs(read) do
    local size = self:add({ operation = "size", type = "int", value = 4 * read.value + axis - 1 })
    local within = self:apply("index", index, size)
    offset = offset and self:apply("add", self:apply("multiply", offset, size), within) or within
  end
  return self:add({ operation = "load", type = read.type, value = read.value, element = read.element, offset })
end

local GAPS = { q_idx = "index_gap", position = "position_gap" }

---Converting each score's distance to a float costs as much as its exponential, and a kernel has it as one already.
---@param node Node an integer
---@return Node? float
function Graph:as_gap(node)
  if node.operation == "absolute" or node.operation == "negate" then
    local inner = self:as_gap(node[1])
    return inner and self:apply(node.operation, inner)
  end
  for side = 1, node.operation == "subtract" and 2 or 0 do
    local name = node[3 - side].value == "kv_idx" and GAPS[node[side].value]
    local gap = name and self:add({ operation = "variable", type = "float", value = name })
    if gap then
      return side == 1 and gap or self:apply("negate", gap)
    end
  end
  return nil
end

---@param node table
---@return Node? cheaper one for a score modifier
function Graph:shortcut(node)
  if node.operation == "divide" and node[1].reads.score and not node[2].reads.score then
    return self:apply("multiply", node[1], self:apply("reciprocal", node[2]))
  end
  return node.operation == "cast" and node.type == "float" and self:as_gap(node[1]) or nil
end

---@param kind "mask_mod"|"score_mod"
---@return Graph
function Graph.read(kind)
  local graph, given, added = setmetatable({ nodes = {}, known = {} }, Graph), read_mod(kind), {}
  for number, node in ipairs(given) do
    for place, operand in ipairs(node) do
      node[place] = added[operand]
    end
    added[number] = kind == "score_mod" and graph:shortcut(node)
      or node.operation == "read" and graph:add_read(node)
      or graph:add(node)
  end
  graph.result, graph.unscaled = added[#added], added[given.unscaled]
  return graph
end

---@param roots Node[]
---@param is_given (fun(node: Node): boolean)? if so, its operands are not needed
---@return Node[] those and all that they need, each after its operands
function Graph:needed_by(roots, is_given)
  local is_needed, needed = {}, {}
  for _, root in ipairs(roots) do
    is_needed[root] = true
  end
  for id = #self.nodes, 1, -1 do
    if is_needed[self.nodes[id]] then
      table.insert(needed, 1, self.nodes[id])
      for _, operand in ipairs(is_given and is_given(self.nodes[id]) and {} or self.nodes[id]) do
        is_needed[operand] = true
      end
    end
  end
  return needed
end

return Graph
