-- The Ampere family (mma.sync, ldmatrix and cp.async): its schedule fields, and which schedules it prefers.
local common = require("plan.fields")
local defaults = require("plan.layout").defaults
local maxima = require("plan.layout").maxima
local q_columns = require("plan.layout").q_columns
local schedules = require("plan.schedule")

---@type Field[]
local FIELDS = {
  { name = "family", choices = { "ampere" }, meaning = "main loop and copy pipeline" },
  { name = "block_m", least = 16, most = 256, step = 16, meaning = "query rows in a block" },
  common.block_n,
  { name = "warp_rows", least = 16, most = 32, step = 16, meaning = "query rows for each warp" },
  common.ctas,
  { name = "stages", least = 1, most = 2, meaning = "K tiles and V tiles in shared memory" },
  common.q_registers,
  { name = "max", choices = { "running", "lazy", "frozen", "surrogate" }, meaning = "how the maximum is kept" },
  {
    name = "row_sum",
    choices = { "vector", "tensor", "ones", "tf32" },
    meaning = "vector adds, or tensor cores: weights times ones, or TF32",
  },
  common.exp2_poly,
  { name = "tensor_share", least = 0, most = 8, meaning = "eighths of the softmax arithmetic done in TF32 MMAs" },
  { name = "split", choices = { "horizontal", "vertical" }, meaning = "the share is columns, or a whole row tile" },
  common.mma_k,
  common.copies,
  common.l2_mib,
  common.decode,
}

-- block_m, block_n, warp_rows and ctas, the preferred first. A warp of 32 rows reads K and V half as often, and a
-- second CTA fills the first one's pauses.
local TILINGS = {
  { 128, 64, 32, 2 }, { 128, 48, 32, 2 }, { 128, 32, 32, 2 }, { 64, 64, 16, 2 }, { 128, 64, 16, 1 }, { 64, 32, 16, 2 },
  { 128, 32, 16, 1 }, { 64, 64, 16, 1 }, { 64, 32, 16, 1 }, { 64, 16, 16, 1 }, { 16, 16, 16, 1 },
}

---@param key Key
---@param overrides Schedule
---@param chip Chip
---@return Schedule[]
local function candidates(key, overrides, chip)
  local turing, list = chip.capability < 80, {}
  for _, tiling in ipairs(TILINGS) do
    local fixed = {
      family = "ampere",
      block_m = tiling[1],
      block_n = tiling[2],
      warp_rows = overrides.split == "vertical" and 32 or tiling[3],
      ctas = tiling[4],
      tensor_share = 0,
      split = "horizontal",
      mma_k = turing and 8 or 16,
      copies = turing and "plain" or "async",
    }
    if key.shape ~= "decode" and key.shape ~= "mixed" or fixed.block_m <= 64 then
      for _, buffers in ipairs(schedules.combinations({
        { "stages", turing and { 1 } or { 2, 1 } },
        { "q_registers", { q_columns(key), 0 } },
      })) do
        list[#list + 1] = schedules.merge(defaults(key, fixed), buffers)
      end
    end
  end
  return list
end

---A tensor share is left out: TF32 misses the accuracy rule on large logits.
---@param key Key
---@param current Schedule
---@return Space
local function space(key, current)
  local blocks = key.shape == "decode" and { { 16, 16, 2 }, { 32, 16, 2 }, { 64, 16, 2 }, { 64, 16, 1 } }
    or { { 128, 32, 2 }, { 256, 32, 1 }, { 128, 16, 1 }, { 64, 16, 2 }, { 64, 16, 3 } }
  return {
    blocks = schedules.tabulate({ "block_m", "warp_rows", "ctas" }, blocks),
    widths = { 128, 96, 64, 48, 32 },
    styles = { {} },
    steps = schedules.singles({
      { "block_n", { current.block_n + 16, current.block_n - 16 } },
      { "q_registers", { 0, q_columns(key) } },
      { "stages", { 1, 2 } },
      { "row_sum", { "ones", "vector" } },
      { "max", maxima(key) },
      { "exp2_poly", { current.exp2_poly - 1, current.exp2_poly + 1 } },
      { "l2_mib", key.features.have.triangular and { current.l2_mib // 4, current.l2_mib * 2 } or {} },
    }),
  }
end

---@type Family
return {
  fields = FIELDS,
  presets = {
    paper = { max = "surrogate", row_sum = "tf32", tensor_share = 2, exp2_poly = 0 },
    vector = { max = "running", row_sum = "vector", tensor_share = 0, exp2_poly = 0 },
  },
  template = "forward/ampere/kernel.cu",
  candidates = candidates,
  space = space,
  settle = function(_, schedule)
    schedule.row_sum = schedule.row_sum == "tensor" and "ones" or schedule.row_sum
  end,
  layout = require("forward.ampere.layout"),
}
