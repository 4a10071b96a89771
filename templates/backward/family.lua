-- What the backward pass's families have in common: some fields, and the way that they are tuned.
local schedules = require("plan.schedule")

local shared = { ROWS = "query rows in a block", KEYS = "keys in a tile", STAGES = "blocks of Q and dO in flight" }

local TILING_VALUES = { block_m = { 32, 64, 128 }, warp_keys = { 16, 32 }, slices = { 1, 2, 4 }, sweeps = { 1, 2 } }

---@type Field
shared.L2_MIB = { name = "l2_mib", least = 1, most = 64, meaning = "Q, dO and dQ that a group of heads keeps in L2" }

---@type Field
shared.PARTS = { name = "parts", least = 0, most = 64, meaning = "items for each tile; 0 lets each call choose" }

---@param key Key
---@return integer
function shared.l2_mib(key)
  return key.features:schedule().l2_mib or 16
end

---@param fixed Schedule
---@param tilings Schedule[]
---@param buffers Schedule[]
---@return Schedule[]
function shared.each_tiling(fixed, tilings, buffers)
  local list = {}
  for _, tiling in ipairs(tilings) do
    for _, counts in ipairs(buffers) do
      list[#list + 1] = schedules.merge(fixed, tiling, counts)
    end
  end
  return list
end

---Each field a step up and down, and every tiling.
---@param fields Field[]
---@param current Schedule
---@return Space
local function space(fields, current)
  local steps, tilings = {}, {}
  for _, field in ipairs(fields) do
    local name, value = field.name, current[field.name]
    if name == "l2_mib" then
      steps[#steps + 1] = { name, { value // 2, value * 2 } }
    elseif field.least and name ~= "mma_k" and name ~= "parts" then
      steps[#steps + 1] = { name, { value - (field.step or 1), value + (field.step or 1) } }
    end
    tilings[#tilings + 1] = TILING_VALUES[name] and { name, TILING_VALUES[name] }
  end
  return {
    blocks = schedules.combinations(tilings), widths = { 128, 64 }, styles = { {} }, steps = schedules.singles(steps),
  }
end

---@param name string
---@param candidates fun(key: Key, overrides: Schedule, chip: Chip): Schedule[]
---@param fields Field[]
---@return Family
function shared.family(name, candidates, fields)
  table.insert(fields, 1, { name = "family", choices = { name }, meaning = "main loop and copy pipeline" })
  return {
    fields = fields,
    presets = {},
    template = "backward/" .. name .. "/kernel.cu",
    candidates = candidates,
    settle = function() end,
    space = function(_, current)
      return space(fields, current)
    end,
    layout = require("backward." .. name .. ".layout"),
  }
end

return shared
