-- The backward pass in each family: its schedule fields, and which schedules it prefers.
local common = require("common.fields")
local schedules = require("schedule")

---@type Field
local SLICES = { name = "slices", least = 1, most = 2, meaning = "warps that share out the same keys' dK and dV" }
local ROWS, KEYS, STAGES = "query rows in a block", "keys that a CTA owns", "blocks of Q and dO in flight"

---Lists put tilings with slices late, since those compute the scores and dP twice.
---@param tilings Schedule[]
---@param fixed Schedule
---@param stages integer[]
---@return Schedule[]
local function each_tiling(tilings, fixed, stages)
  local list = {}
  for _, sizes in ipairs(tilings) do
    for _, count in ipairs(stages) do
      list[#list + 1] = schedules.merge(fixed, sizes, { stages = count })
    end
  end
  return list
end

---@param block_m integer
---@param block_n integer
---@param slices integer
---@param warp_keys integer?
---@param ctas integer?
---@return Schedule
local function tiling(block_m, block_n, slices, warp_keys, ctas)
  return { block_m = block_m, block_n = block_n, slices = slices, warp_keys = warp_keys, ctas = ctas }
end

---@param name string
---@param fields Field[]
---@param candidates fun(key: Key, overrides: Schedule, chip: Chip): Schedule[]
---@return Family
local function family(name, fields, candidates)
  table.insert(fields, 1, { name = "family", choices = { name }, meaning = "main loop and copy pipeline" })
  return {
    fields = fields,
    presets = {},
    template = "backward/" .. name .. ".cu",
    candidates = candidates,
    settle = function() end,
    layout = require("backward.layout"),
  }
end

return {
  hopper = family("hopper", {
    { name = "block_m", least = 64, most = 128, step = 64, meaning = ROWS },
    { name = "block_n", least = 64, most = 128, step = 64, meaning = KEYS },
    { name = "stages", least = 1, most = 4, meaning = STAGES },
    SLICES,
  }, function()
    local tilings = { tiling(128, 128, 1), tiling(64, 128, 1), tiling(64, 64, 2), tiling(64, 64, 1) }
    return each_tiling(tilings, { family = "hopper" }, { 3, 2 })
  end),

  ampere = family("ampere", {
    { name = "block_m", least = 16, most = 128, step = 16, meaning = ROWS },
    { name = "block_n", least = 16, most = 128, step = 16, meaning = KEYS },
    { name = "warp_keys", least = 16, most = 32, step = 16, meaning = "keys for each warp" },
    common.ctas,
    { name = "stages", least = 1, most = 2, meaning = STAGES },
    SLICES,
    common.mma_k,
    common.copies,
  }, function(_, _, chip)
    local turing = chip.capability < 80
    local fixed = { family = "ampere", mma_k = turing and 8 or 16, copies = turing and "plain" or "async" }
    return each_tiling({
      tiling(32, 128, 1, 32, 2), tiling(64, 128, 1, 16, 1), tiling(32, 128, 1, 16, 1), tiling(32, 64, 1, 16, 1),
      tiling(64, 64, 2, 16, 1), tiling(32, 64, 2, 16, 1), tiling(32, 32, 2, 16, 1), tiling(16, 32, 2, 16, 1),
    }, fixed, turing and { 1 } or { 2, 1 })
  end),
}
