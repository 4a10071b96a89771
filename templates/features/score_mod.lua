-- A user's score modifier, with its derivative and the gradients of its tables.
local derivative = require("mods.derivative")
local Graph = require("mods.graph")

---A frozen maximum must be done again if later tiles score far above the first one visited, which holds the last keys.
---@param graph Graph
---@param key Key
---@return boolean
local function may_favour_early_keys(graph, key)
  for _, node in ipairs(graph:needed_by({ graph.result })) do
    local by_key = node.reads.kv_idx or node.reads.index_gap or node.reads.position_gap
    if by_key and (not key.causal or node.operation == "load" or node.operation == "where") then
      return true
    end
  end
  return false
end

---@param key Key
---@return Feature?
return function(key)
  local graph = key.score_mod and Graph.read("score_mod")
  return graph and {
    helpers = not key.mask_mod and '${include("mods/operations.cu")}',
    hooks = "features/score_mod.cu",
    adds = true,
    derivative = not derivative.only_shifts(graph.result),
    reads_gradients = key.table_gradients,
    schedule = may_favour_early_keys(graph, key) and { max = "lazy" },
    most_rows = 128,
    registers = 0.5,
  }
end
