-- The Hopper family (TMA and wgmma): its schedule fields, and which schedules it prefers.
local common = require("common.fields")
local schedules = require("schedule")

---@type Field[]
local FIELDS = {
  { name = "family", choices = { "hopper" }, meaning = "main loop and copy pipeline" },
  { name = "block_m", least = 64, most = 256, step = 64, meaning = "query rows in a block, 64 for each warpgroup" },
  { name = "block_n", least = 16, most = 256, step = 16, meaning = "keys in a tile" },
  { name = "stages", least = 1, most = 8, meaning = "K tiles and V tiles in flight" },
  { name = "q_stages", least = 1, most = 2, meaning = "Q blocks in flight" },
  { name = "q_registers", least = 0, most = 256, step = 16, meaning = "columns of Q held in registers" },
  common.max,
  {
    name = "row_sum",
    choices = { "vector", "tensor", "ones", "mma" },
    meaning = "vector adds, or tensor cores: ones beside V, or its own wgmma",
  },
  common.exp2_poly,
  { name = "turns", choices = { "off", "scores", "both" }, meaning = "products that a warpgroup issues in its turn" },
  { name = "deal", choices = { "static", "dynamic" }, meaning = "blocks go to CTAs in rotation, or from a counter" },
  { name = "l2_mib", least = 1, most = 64, meaning = "K and V that causal blocks keep in L2 together" },
  { name = "x", least = 0, most = 255, meaning = "experiments" },
}

-- Below these tile widths, a further warpgroup costs more than it hides.
local NARROWEST_TILE = { [192] = 96 }

---@param key Key
---@param overrides Schedule
---@return Schedule[]
local function candidates(key, overrides)
  local whole_q = (key.head_dim + 15) // 16 * 16
  local defaults = {
    family = "hopper",
    max = "frozen",
    row_sum = "tensor",
    exp2_poly = 0,
    turns = "both",
    deal = key.causal and "dynamic" or "static",
    l2_mib = 16,
    x = 0,
  }
  local axes = {
    { "block_m", key.shape == "decode" and { 64 } or { 192, 128 } },
    { "block_n", { 128, 112, 96, 80, 64, 48, 32, 16 } },
    { "stages", { 3, 2 } },
    { "q_registers", { whole_q, 0 } },
    { "q_stages", { 1 } },
  }
  for _, axis in ipairs(axes) do
    axis[2] = overrides[axis[1]] and { overrides[axis[1]] } or axis[2]
  end
  local list = {}
  for _, tiles in ipairs(schedules.combinations(axes)) do
    if overrides.block_m or tiles.block_n >= (NARROWEST_TILE[tiles.block_m] or 0) then
      list[#list + 1] = schedules.merge(defaults, tiles)
    end
  end
  return list
end

---@param key Key
---@param schedule Schedule
local function settle(key, schedule)
  if schedule.row_sum == "tensor" then
    -- Ones can sit beside V only after whole 64-column chunks, and more padding costs more than a wgmma.
    schedule.row_sum = -key.value_dim % 64 <= 8 and "ones" or "mma"
  end
end

---@type Family
return {
  fields = FIELDS,
  template = "hopper/forward.cu",
  candidates = candidates,
  settle = settle,
  layout = require("hopper.layout"),
}
