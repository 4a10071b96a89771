-- The Hopper family (TMA and wgmma): its schedule fields, and which schedules it prefers.
local common = require("plan.fields")
local defaults = require("plan.layout").defaults
local e4m3 = require("forward.hopper.e4m3")
local maxima = require("plan.layout").maxima
local q_columns = require("plan.layout").q_columns
local value_columns = require("plan.layout").value_columns
local schedules = require("plan.schedule")

---@type Field[]
local FIELDS = {
  { name = "family", choices = { "hopper" }, meaning = "main loop and copy pipeline" },
  { name = "block_m", least = 64, most = 256, step = 64, meaning = "query rows in a block, 64 for each warpgroup" },
  common.block_n,
  { name = "stages", least = 1, most = 8, meaning = "K tiles and V tiles in flight" },
  { name = "q_stages", least = 1, most = 2, meaning = "Q blocks in flight" },
  common.q_registers,
  { name = "max", choices = { "running", "lazy", "frozen" }, meaning = "how the maximum is kept" },
  {
    name = "row_sum",
    choices = { "vector", "tensor", "ones", "mma" },
    meaning = "vector adds, or tensor cores: ones beside V, or its own wgmma",
  },
  common.exp2_poly,
  { name = "turns", choices = { "off", "scores", "both" }, meaning = "products that a warpgroup issues in its turn" },
  { name = "deal", choices = { "static", "dynamic" }, meaning = "blocks go to CTAs in rotation, or from a counter" },
  common.l2_mib,
  common.decode,
  { name = "rounding", choices = { "after", "between" }, meaning = "weights are rounded after or between exps" },
  { name = "bank_keys", least = 128, most = 1024, step = 128, meaning = "keys that e4m3 adds up at a time" },
  { name = "v_ahead", least = 0, most = 65536, meaning = "rows for each key from which e4m3 V is transposed ahead" },
}

---Tile sizes, the preferred first. Narrow heads are bound by the softmax, and want more warpgroups to hide it.
---@param key Key
---@return integer[][]
local function tile_sizes(key)
  if key.e4m3 and key.shape == "mixed" then
    return { { 128, 128 }, { 128, 64 }, { 64, 128 } }
  elseif key.e4m3 then
    return key.shape == "decode" and { { 64, 128 } }
      or { { 256, 64 }, { 192, 64 }, { 128, 128 }, { 128, 64 }, { 64, 128 } }
  elseif key.shape == "decode" and key.head_dim + key.value_dim == 256 and not (key.paged or key.e4m3_kv) then
    return { { 64, 32 }, { 64, 16 } }
  elseif key.shape == "decode" and key.head_dim + key.value_dim > (key.e4m3_kv and 256 or 128) then
    return { { 64, 64 }, { 64, 32 }, { 64, 16 } }
  elseif key.shape == "decode" or key.head_dim > 256 then
    return { { 64, 128 }, { 64, 64 }, { 64, 32 }, { 64, 16 } }
  end
  local sizes = { { 128, 128 }, { 128, 64 }, { 128, 32 }, { 128, 16 }, { 64, 16 } }
  if key.head_dim + key.value_dim <= 224 and key.shape ~= "mixed" and key.features:suit_blocks_of(256) then
    table.insert(sizes, 1, { 192, 64 })
    table.insert(sizes, 1, { 256, 64 })
  end
  return sizes
end

---Decoding keeps few bytes under way: with more, SMs drift apart and memory serves them less well.
---@param key Key
---@param block_n integer
---@return integer[]
local function stage_counts(key, block_n)
  if key.e4m3 or key.e4m3_kv then
    return { block_n < 128 and 6 or 4, 4, 3, 2 }
  end
  return (block_n > 64 or key.shape == "decode") and { 3, 2 } or { 8, 4, 3, 2 }
end

---@param key Key
---@param overrides Schedule
---@return Schedule[]
local function candidates(key, overrides)
  local list = {}
  for _, size in ipairs(tile_sizes(key)) do
    local block_m, block_n = overrides.block_m or size[1], overrides.block_n or size[2]
    -- With many warpgroups the softmax sets the pace, and rounding is best hidden in it. In fp16 that is slower.
    local crowded = block_m > 128
    local interleaved = crowded and (key.e4m3 or key.dtype == "bf16" and key.head_dim + key.value_dim <= 160)
    local fixed = {
      family = "hopper",
      block_m = block_m,
      block_n = block_n,
      rounding = (interleaved or key.e4m3_kv) and "between" or "after",
      bank_keys = 1024,
      v_ahead = e4m3.usual_v_ahead(key, block_n, overrides),
      turns = crowded and not interleaved and "off" or "both",
      deal = key.shape == "decode" and "static" or "dynamic",
    }
    for _, buffers in ipairs(schedules.combinations({
      { "stages", stage_counts(key, block_n) },
      { "q_registers", { q_columns(key), 0 } },
      { "q_stages", { block_m == 256 and 2 or 1, 1 } },
    })) do
      list[#list + 1] = schedules.merge(defaults(key, fixed), buffers)
    end
  end
  -- What fits only with a single stage is slow, but possible.
  list[#list + 1] = schedules.merge(list[#list], { stages = 1 })
  return list
end

---@param key Key
---@param schedule Schedule
local function settle(key, schedule)
  if schedule.row_sum == "tensor" and key.e4m3 then
    schedule.row_sum = key.value_dim % 128 == 0 and "ones" or "mma"
  elseif schedule.row_sum == "tensor" then
    -- Ones can sit beside V only after whole 64-column chunks, and more padding costs more than a wgmma.
    schedule.row_sum = -value_columns(key) % 64 <= 8 and "ones" or "mma"
  end
end

---@param key Key
---@param current Schedule
---@return Space
local function space(key, current)
  local one_warpgroup = key.shape == "decode" or key.head_dim > 256
  return {
    blocks = schedules.singles({ { "block_m", one_warpgroup and { 64 } or { 128, 192, 256 } } }),
    widths = one_warpgroup and { 128, 64, 32, 16 } or { 192, 160, 128, 96, 80, 64, 48 },
    styles = {
      { turns = one_warpgroup and current.turns or "both", rounding = "after" },
      { turns = one_warpgroup and current.turns or "both", rounding = "between" },
      { turns = one_warpgroup and current.turns or "off", rounding = "after" },
    },
    steps = schedules.singles({
      { "v_ahead", key.e4m3 and { 0, 1024 } or {} },
      { "turns", one_warpgroup and {} or { "off", "both" } },
      { "rounding", { "after", "between" } },
      { "exp2_poly", { current.exp2_poly - 1, current.exp2_poly + 1 } },
      { "q_registers", { 0, q_columns(key), q_columns(key) // 64 * 32 } },
      { "stages", { current.stages - 1, current.stages + 1, current.stages // 2 + 1 } },
      { "q_stages", { 1, 2 } },
      { "row_sum", { "ones", "mma", "vector" } },
      { "max", maxima(key) },
      -- A static deal may win on an idle GPU, but takes up to twice as long once another kernel holds an SM.
      { "deal", key.shape == "decode" and { "static", "dynamic" } or {} },
      { "l2_mib", key.features.have.triangular and { current.l2_mib // 2, current.l2_mib * 2 } or {} },
    }),
  }
end

---@type Family
return {
  fields = FIELDS,
  presets = {
    paper = { max = "running", row_sum = "mma", exp2_poly = 0 },
    vector = { max = "running", row_sum = "vector", exp2_poly = 0 },
  },
  template = "forward/hopper/kernel.cu",
  candidates = candidates,
  settle = settle,
  space = space,
  layout = require("forward.hopper.layout"),
}
