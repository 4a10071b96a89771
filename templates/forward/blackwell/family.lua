-- The Blackwell family (tcgen05 and tensor memory): its schedule fields, and which schedules it prefers.
local common = require("plan.fields")
local defaults = require("plan.layout").defaults
local maxima = require("plan.layout").maxima
local schedules = require("plan.schedule")

---@type Field[]
local FIELDS = {
  { name = "family", choices = { "blackwell" }, meaning = "main loop and copy pipeline" },
  { name = "block_m", least = 128, most = 256, step = 128, meaning = "query rows in a block, 128 for each warpgroup" },
  { name = "block_n", least = 16, most = 128, step = 16, meaning = "keys in a tile" },
  { name = "stages", least = 1, most = 8, meaning = "K tiles and V tiles in flight" },
  { name = "q_stages", least = 1, most = 2, meaning = "Q blocks in flight" },
  { name = "max", choices = { "running", "lazy", "frozen" }, meaning = "how the maximum is kept" },
  {
    name = "row_sum",
    choices = { "vector", "tensor", "ones", "mma" },
    meaning = "vector adds, or tensor cores: ones beside V, or its own MMA",
  },
  common.exp2_poly,
  { name = "weights", choices = { "apart", "over_scores" }, meaning = "where they lie in tensor memory" },
  common.l2_mib,
  common.decode,
}

---@param key Key
---@param overrides Schedule
---@param chip Chip
---@return Schedule[]
local function candidates(key, overrides, chip)
  local fixed = defaults(key, { family = "blackwell", q_registers = 0 })
  fixed.deal, fixed.exp2_poly = "dynamic", chip.capability == 100 and 1 or 0 -- sm_103 has twice the exponentials
  -- A frozen maximum in fp16 keeps a tile's weights both rounded and whole, and 128 of them do not fit twice.
  fixed.max = key.dtype == "fp16" and not key.e4m3 and "lazy" or fixed.max
  local list = schedules.combinations({
    { "block_m", (key.shape == "decode" or key.value_dim > 128) and { 128 } or { 256, 128 } },
    { "block_n", { overrides.block_n or 128, 96, 64, 32 } },
    { "stages", { 4, 3, 2 } },
    { "q_stages", { 2, 1 } },
    { "weights", { "apart", "over_scores" } },
  })
  for index, tiling in ipairs(list) do
    list[index] = schedules.merge(fixed, tiling)
  end
  list[#list + 1] = schedules.merge(list[#list], { stages = 1 })
  return list
end

---Ones can sit beside V only after whole chunks.
---@param key Key
---@param schedule Schedule
local function settle(key, schedule)
  if schedule.row_sum == "tensor" then
    schedule.row_sum = key.value_dim % (key.e4m3 and 128 or 64) == 0 and "ones" or "mma"
  end
end

---@param key Key
---@param current Schedule
---@return Space
local function space(key, current)
  return {
    blocks = schedules.singles({ { "block_m", key.shape == "decode" and { 128 } or { 256, 128 } } }),
    widths = { 128, 112, 96, 80, 64 },
    styles = schedules.singles({ { "max", maxima(key) } }),
    steps = schedules.singles({
      { "exp2_poly", { current.exp2_poly - 1, current.exp2_poly + 1, current.exp2_poly + 2 } },
      { "row_sum", { "ones", "mma", "vector" } },
      { "max", maxima(key) },
      { "weights", { "apart", "over_scores" } },
      { "stages", { current.stages - 1, current.stages + 1 } },
      { "q_stages", { 1, 2 } },
      { "l2_mib", key.features.have.triangular and { current.l2_mib * 2, current.l2_mib * 4 } or {} },
    }),
  }
end

---@param key Key
---@return string?
local function declines(key)
  if math.max(key.head_dim, key.value_dim) > 256 then
    return "its tensor memory and shared memory hold heads of at most 256 columns"
  end
  return key.e4m3_kv and "it has no warps to widen e4m3 K and V for 16-bit queries" or nil
end

---@type Family
return {
  declines = declines,
  fields = FIELDS,
  presets = {
    paper = { max = "running", row_sum = "mma", exp2_poly = 0 },
    vector = { max = "running", row_sum = "vector", exp2_poly = 0 },
  },
  template = "forward/blackwell/kernel.cu",
  candidates = candidates,
  settle = settle,
  space = space,
  layout = require("forward.blackwell.layout"),
}
