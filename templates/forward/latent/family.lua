-- The latent family: Hopper's pipeline, for values that are the first columns of their keys.
local common = require("plan.fields")
local defaults = require("plan.layout").defaults
local schedules = require("plan.schedule")

---@type Field[]
local FIELDS = {
  { name = "family", choices = { "latent" }, meaning = "main loop and copy pipeline" },
  { name = "block_m", least = 64, most = 64, meaning = "query rows in a block" },
  { name = "block_n", least = 16, most = 64, step = 16, meaning = "keys in a tile" },
  { name = "stages", least = 1, most = 8, meaning = "tiles in flight" },
  common.exp2_poly,
}

-- The second warpgroup adds up the rounded weights itself, and has no way to do a block again.
local FIXED = { max = "lazy", row_sum = "vector", decode = "on", deal = "dynamic", q_registers = 0, q_stages = 1 }

---@param key Key
---@return Schedule[]
local function candidates(key)
  local list = schedules.combinations({ { "block_n", { 64 } }, { "stages", { 8, 4, 3, 2, 1 } } })
  for index, buffers in ipairs(list) do
    list[index] = schedules.merge(defaults(key, { family = "latent", block_m = 64 }), FIXED, buffers)
  end
  return list
end

---@param current Schedule
---@return Space
local function space(_, current)
  local steps = schedules.singles({ { "exp2_poly", { current.exp2_poly + 1 } } })
  return { blocks = { {} }, widths = { 64, 48, 32 }, styles = { {} }, steps = steps }
end

---Narrower values fit one warpgroup of the Hopper family, which overlaps its tiles. Overrides that name no family are
---meant for that one too.
---@param key Key
---@param override_text string
---@return boolean
local function takes(key, override_text)
  local is_wide = key.latent and not key.e4m3 and key.value_dim > 256 and key.value_dim % 128 == 0
  return is_wide and not key.features.have.isolates_rows and not override_text:find("=")
end

---@type Family
return {
  takes = takes,
  fields = FIELDS,
  presets = {},
  template = "forward/latent/kernel.cu",
  candidates = candidates,
  settle = function() end,
  space = space,
  layout = require("forward.latent.layout"),
}
