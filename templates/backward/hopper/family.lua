-- The backward pass in the Hopper family: its schedule fields, and which schedules it prefers.
local schedules = require("plan.schedule")
local shared = require("backward.family")

local tabulate = schedules.tabulate

---@param key Key
---@return Schedule[]
local function candidates(key)
  local fixed = { family = "hopper", block_n = 128, l2_mib = shared.l2_mib(key), parts = 0 }
  local tilings = tabulate({ "block_m", "sweeps" }, { { 128, 1 }, { 64, 1 }, { 64, 2 } })
  local list = shared.each_tiling(fixed, tilings, tabulate(
    { "stages", "gradient_stages", "kv_stages", "piece_stages" },
    { { 2, 2, 2, 2 }, { 2, 2, 2, 1 }, { 2, 2, 1, 2 }, { 2, 2, 1, 1 }, { 2, 1, 1, 1 } }))
  list[#list + 1] = schedules.merge(list[#list], { stages = 1 })
  return list
end

local family = shared.family("hopper", candidates, {
  { name = "block_m", least = 64, most = 128, step = 64, meaning = shared.ROWS },
  { name = "block_n", least = 128, most = 128, meaning = shared.KEYS },
  { name = "sweeps", least = 1, most = 2, meaning = "one kernel for all gradients, or another for dV" },
  { name = "stages", least = 1, most = 4, meaning = shared.STAGES },
  { name = "kv_stages", least = 1, most = 2, meaning = "tiles of K and V in flight" },
  { name = "gradient_stages", least = 1, most = 3, meaning = "blocks of dS in flight" },
  { name = "piece_stages", least = 1, most = 3, meaning = "pieces of dQ in flight" },
  shared.L2_MIB,
  shared.PARTS,
})

---Wider heads' dK fills a thread's registers.
---@param key Key
---@return boolean
function family.takes(key)
  return math.max(key.head_dim, key.value_dim) <= 256
end

return family
