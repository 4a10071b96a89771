-- Differentiates a score modifier, from its result backwards.
local derivative = {}

---@alias Apply fun(operation: string, ...: Node|number): Node

---@param apply Apply
---@param wins Node
---@param a Node
---@param b Node
---@return Node
local function share_of_extreme(apply, wins, a, b)
  return apply("where", wins, 1, apply("where", apply("equal", a, b), 0.5, 0))
end

---The derivatives of `y` by each of its operands. An operation that is not here has none.
---@type table<string, fun(f: Apply, y: Node, a: Node, b: Node): (Node|number)?, (Node|number)?>
local RULES = {
  add = function() return 1, 1 end,
  subtract = function() return 1, -1 end,
  negate = function() return -1 end,
  multiply = function(_, _, a, b) return b, a end,
  divide = function(f, y, _, b) return f("divide", 1, b), f("divide", f("negate", y), b) end,
  reciprocal = function(f, y) return f("negate", f("multiply", y, y)) end,
  absolute = function(f, _, a) return f("where", f("less", a, 0), -1, f("where", f("less", 0, a), 1, 0)) end,
  minimum = function(f, _, a, b)
    return share_of_extreme(f, f("less", a, b), a, b), share_of_extreme(f, f("less", b, a), a, b)
  end,
  maximum = function(f, _, a, b)
    return share_of_extreme(f, f("less", b, a), a, b), share_of_extreme(f, f("less", a, b), a, b)
  end,
  power = function(f, y, a, b)
    return f("multiply", b, f("power", a, f("subtract", b, 1))),
      f("where", f("equal", a, 0), 0, f("multiply", y, f("log", a)))
  end,
  exp = function(_, y) return y end,
  exp2 = function(f, y) return f("multiply", y, math.log(2)) end,
  log = function(f, _, a) return f("divide", 1, a) end,
  log2 = function(f, _, a) return f("divide", 1 / math.log(2), a) end,
  log1p = function(f, _, a) return f("divide", 1, f("add", a, 1)) end,
  sqrt = function(f, y) return f("divide", 0.5, y) end,
  tanh = function(f, y) return f("subtract", 1, f("multiply", y, y)) end,
  sigmoid = function(f, y) return f("multiply", y, f("subtract", 1, y)) end,
  sin = function(f, _, a) return f("cos", a) end,
  cos = function(f, _, a) return f("negate", f("sin", a)) end,
}

---@param graph Graph
---@return table<Node, Node> slopes the derivative of the result by each node that it has one by
function derivative.of(graph)
  ---@type Apply
  local function apply(operation, ...)
    local operands = { ... }
    for place, operand in ipairs(operands) do
      operands[place] = type(operand) == "number" and graph:number(operand) or operand
    end
    return graph:apply(operation, table.unpack(operands))
  end

  local slopes, nodes = { [graph.result] = graph:number(1) }, graph:needed_by({ graph.result })
  local function pass_on(operand, slope)
    slopes[operand] = slopes[operand] and apply("add", slopes[operand], slope) or slope
  end
  for place = #nodes, 1, -1 do
    local node = nodes[place]
    local slope = slopes[node]
    if slope and node.operation == "where" then
      pass_on(node[2], apply("where", node[1], slope, 0))
      pass_on(node[3], apply("where", node[1], 0, slope))
    elseif slope and RULES[node.operation] then
      for which, factor in ipairs({ RULES[node.operation](apply, node, node[1], node[2]) }) do
        pass_on(node[which], apply("multiply", slope, factor))
      end
    end
  end
  return slopes
end

local TAME = { add = true, subtract = true, multiply = true, negate = true, tanh = true, sigmoid = true }

---@param graph Graph
---@param root Node
---@return boolean whether it is finite wherever the score and the mod's numbers are
function derivative.is_tame(graph, root)
  for _, node in ipairs(graph:needed_by({ root })) do
    if next(node.reads) and node.value ~= "score" and not TAME[node.operation] then
      return false
    end
  end
  return true
end

---@param node Node
---@return boolean whether it is the score plus something that does not depend on the score
function derivative.only_shifts(node)
  for side = 1, node.operation == "add" and 2 or node.operation == "subtract" and 1 or 0 do
    if not node[3 - side].reads.score then
      return derivative.only_shifts(node[side])
    end
  end
  return node.value == "score"
end

return derivative
