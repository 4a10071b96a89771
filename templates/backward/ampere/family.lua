-- The backward pass in the Ampere family: its schedule fields, and which schedules it prefers.
local common = require("plan.fields")
local shared = require("backward.family")
local tabulate = require("plan.schedule").tabulate

---@param key Key
---@param chip Chip
---@return Schedule[]
local function candidates(key, _, chip)
  local turing = chip.capability < 80
  local fixed = {
    family = "ampere", l2_mib = shared.l2_mib(key), parts = 0,
    mma_k = turing and 8 or 16, copies = turing and "plain" or "async",
  }
  local tilings = {
    { 32, 128, 1, 32, 2 }, { 64, 128, 1, 16, 1 }, { 32, 128, 1, 16, 1 }, { 32, 64, 1, 16, 1 },
    { 64, 64, 2, 16, 1 }, { 32, 64, 2, 16, 1 }, { 32, 32, 2, 16, 1 }, { 32, 16, 2, 16, 1 },
    { 32, 32, 4, 16, 1 }, { 16, 32, 4, 16, 1 }, { 32, 16, 4, 16, 1 }, { 16, 16, 4, 16, 1 },
  }
  -- Square shares need fewer loads, but slices are padded to whole chunks.
  if math.min(key.head_dim, key.value_dim) > 96 then
    table.insert(tilings, 2, { 64, 128, 2, 32, 1 })
  end
  return shared.each_tiling(fixed, tabulate({ "block_m", "block_n", "slices", "warp_keys", "ctas" }, tilings),
    turing and { { stages = 1 } } or { { stages = 2 }, { stages = 1 } })
end

return shared.family("ampere", candidates, {
  { name = "block_m", least = 16, most = 128, step = 16, meaning = shared.ROWS },
  { name = "block_n", least = 16, most = 128, step = 16, meaning = shared.KEYS },
  { name = "warp_keys", least = 16, most = 32, step = 16, meaning = "keys for each warp" },
  { name = "slices", least = 1, most = 4, meaning = "warps that share out the same keys' work" },
  common.ctas,
  { name = "stages", least = 1, most = 2, meaning = shared.STAGES },
  shared.L2_MIB,
  shared.PARTS,
  common.mma_k,
  common.copies,
})
