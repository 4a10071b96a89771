-- The backward pass in each family: its schedule fields, and which schedules it prefers.
local common = require("common.fields")
local schedules = require("schedule")

local tabulate = schedules.tabulate

local ROWS, KEYS, STAGES = "query rows in a block", "keys in a tile", "blocks of Q and dO in flight"

local TILING_VALUES = { block_m = { 32, 64, 128 }, warp_keys = { 16, 32 }, slices = { 1, 2 }, sweeps = { 1, 2 } }

---@type Field
local L2_MIB = { name = "l2_mib", least = 1, most = 64, meaning = "Q, dO and dQ that a group of heads keeps in L2" }

---Short tiles that take turns need more heads between them, to start far enough apart.
---@param key Key
---@return integer
local function l2_mib(key)
  return key.deterministic and key.causal and 32 or 16
end

---@param fixed Schedule
---@param tilings Schedule[]
---@param buffers Schedule[]
---@return Schedule[]
local function each_tiling(fixed, tilings, buffers)
  local list = {}
  for _, tiling in ipairs(tilings) do
    for _, counts in ipairs(buffers) do
      list[#list + 1] = schedules.merge(fixed, tiling, counts)
    end
  end
  return list
end

---@param key Key
---@return Schedule[]
local function hopper_candidates(key)
  local fixed = { family = "hopper", block_n = 128, l2_mib = l2_mib(key) }
  local list = each_tiling(fixed, tabulate({ "block_m", "sweeps" }, { { 128, 1 }, { 64, 1 }, { 64, 2 } }), tabulate(
    { "stages", "gradient_stages", "kv_stages", "piece_stages" },
    { { 2, 2, 2, 2 }, { 2, 2, 2, 1 }, { 2, 2, 1, 2 }, { 2, 2, 1, 1 }, { 2, 1, 1, 1 } }))
  list[#list + 1] = schedules.merge(list[#list], { stages = 1 })
  return list
end

---@param key Key
---@param chip Chip
---@return Schedule[]
local function ampere_candidates(key, _, chip)
  local turing = chip.capability < 80
  local fixed = {
    family = "ampere", l2_mib = l2_mib(key), mma_k = turing and 8 or 16, copies = turing and "plain" or "async",
  }
  local tilings = {
    { 32, 128, 1, 32, 2 }, { 64, 128, 1, 16, 1 }, { 32, 128, 1, 16, 1 }, { 32, 64, 1, 16, 1 },
    { 64, 64, 2, 16, 1 }, { 32, 64, 2, 16, 1 }, { 32, 32, 2, 16, 1 }, { 32, 16, 2, 16, 1 },
  }
  -- Square shares need fewer loads, but slices are padded to whole chunks.
  if math.min(key.head_dim, key.value_dim) > 96 then
    table.insert(tilings, 2, { 64, 128, 2, 32, 1 })
  end
  return each_tiling(fixed, tabulate({ "block_m", "block_n", "slices", "warp_keys", "ctas" }, tilings),
    turing and { { stages = 1 } } or { { stages = 2 }, { stages = 1 } })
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
    elseif field.least and name ~= "mma_k" then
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
local function family(name, candidates, fields)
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

return {
  hopper = family("hopper", hopper_candidates, {
    { name = "block_m", least = 64, most = 128, step = 64, meaning = ROWS },
    { name = "block_n", least = 128, most = 128, meaning = KEYS },
    { name = "sweeps", least = 1, most = 2, meaning = "one kernel for all gradients, or another for dV" },
    { name = "stages", least = 1, most = 4, meaning = STAGES },
    { name = "kv_stages", least = 1, most = 2, meaning = "tiles of K and V in flight" },
    { name = "gradient_stages", least = 1, most = 3, meaning = "blocks of dS in flight" },
    { name = "piece_stages", least = 1, most = 3, meaning = "pieces of dQ in flight" },
    L2_MIB,
  }),

  ampere = family("ampere", ampere_candidates, {
    { name = "block_m", least = 16, most = 128, step = 16, meaning = ROWS },
    { name = "block_n", least = 16, most = 128, step = 16, meaning = KEYS },
    { name = "warp_keys", least = 16, most = 32, step = 16, meaning = "keys for each warp" },
    { name = "slices", least = 1, most = 2, meaning = "warps that share out the same keys' work" },
    common.ctas,
    { name = "stages", least = 1, most = 2, meaning = STAGES },
    L2_MIB,
    common.mma_k,
    common.copies,
  }),
}
