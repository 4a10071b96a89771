-- The backward pass in the Blackwell family: its schedule fields, and which schedules it prefers.
local schedules = require("plan.schedule")
local shared = require("backward.family")

---@param key Key
---@return Schedule[]
local function candidates(key)
  local fixed = { family = "blackwell", block_n = 128, l2_mib = shared.l2_mib(key), parts = 0 }
  return shared.each_tiling(fixed, schedules.tabulate({ "block_m" }, { { 128 }, { 64 } }), schedules.tabulate(
    { "stages", "d_out_stages", "kv_stages" }, { { 3, 2, 2 }, { 2, 2, 2 }, { 2, 2, 1 }, { 2, 1, 1 } }))
end

local family = shared.family("blackwell", candidates, {
  { name = "block_m", least = 64, most = 128, step = 64, meaning = shared.ROWS },
  { name = "block_n", least = 128, most = 128, meaning = shared.KEYS },
  { name = "stages", least = 2, most = 4, meaning = "blocks of Q in flight" },
  { name = "d_out_stages", least = 1, most = 4, meaning = "blocks of dO in flight" },
  { name = "kv_stages", least = 1, most = 2, meaning = "tiles of K and V in flight" },
  shared.L2_MIB,
  shared.PARTS,
})

---@param key Key
---@return string?
function family.declines(key)
  local fits = key.head_dim <= 192 and key.value_dim <= 128
  return not fits and "its tensor memory holds dK of at most 192 columns, and dV of at most 128" or nil
end

return family
