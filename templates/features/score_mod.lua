-- A user's score modifier, with its derivative and the gradients of its tables.
local derivative = require("mods.derivative")
local Graph = require("mods.graph")

local MOST_LIGHT_NODES = 8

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

---@param graph Graph
---@return boolean whether it is short, and reads no table for each key
local function is_light(graph)
  local per_score = 0
  for _, node in ipairs(graph:needed_by({ graph.result })) do
    local reads = node.reads
    local varies = reads.score or reads.kv_idx or reads.index_gap or reads.position_gap
    per_score = per_score + (not varies and 0 or node.operation == "load" and math.huge or 1)
  end
  return per_score <= MOST_LIGHT_NODES
end

---@param key Key
---@return Feature?
return function(key)
  local graph = key.score_mod and Graph.read("score_mod")
  local is_derived = graph and not derivative.only_shifts(graph.result)
  return graph and {
    helpers = not key.mask_mod and '${include_all({ "mods/operations.cu", "mods/bounds.cu" })}',
    hooks = "features/score_mod.cu",
    adds = true,
    derivative = is_derived,
    reads_gradients = key.table_gradients,
    schedule = may_favour_early_keys(graph, key) and { max = "lazy" },
    most_rows = not is_light(graph) and 128,
    registers = (not is_light(graph) or is_derived and key.pass == "backward") and 0.5,
  }
end
