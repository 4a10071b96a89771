-- Decides everything about a kernel before a line of it is printed. Pure: no CUDA, no GPU.
local keys = require("key")
local refusal = require("refusal")
local schedules = require("schedule")
local tuning = require("tuning")

local planner = {}

---@class Chip
---@field family string
---@field target string what NVRTC compiles for
---@field shared_bytes integer per CTA

---@type table<string, Chip>
local CHIPS = {
  sm_90 = { family = "hopper", target = "sm_90a", shared_bytes = 227 * 1024 },
}

---@class Family
---@field fields Field[]
---@field template string
---@field candidates fun(key: Key, overrides: Schedule): Schedule[] the preferred first, the most frugal last
---@field settle fun(key: Key, schedule: Schedule) turns values that leave the choice to the family into definite ones
---@field layout fun(key: Key, schedule: Schedule, chip: Chip): Layout or a refusal

---@class Layout
---@field registers Budget
---@field shared Budget
---@field record string[] the lines of the launch record

---@class Plan
---@field key Key
---@field chip Chip
---@field family Family
---@field schedule Schedule
---@field layout Layout
---@field tuned boolean whether it starts from a row of the tuning table

---@param key_text string
---@param override_text string
---@return Plan
function planner.plan(key_text, override_text)
  local key = keys.parse(key_text)
  local chip = CHIPS[key.arch]
    or refusal.raise("there are no kernels for %s: FlashT needs sm_90 (H100, H200)", key.arch)
  ---@type Family
  local family = require(chip.family .. ".family")
  local overrides = schedules.parse(family.fields, override_text)
  local candidates = family.candidates(key, overrides)
  local row = tuning.find(key)
  if row then
    table.insert(candidates, 1, schedules.merge(candidates[1], schedules.parse(family.fields, row)))
  end

  local layout, reason
  for rank, candidate in ipairs(candidates) do
    local schedule = schedules.merge(candidate, overrides)
    family.settle(key, schedule)
    layout, reason = refusal.catch(family.layout, key, schedule, chip)
    if layout then
      local tuned = row ~= nil and rank == 1
      return { key = key, chip = chip, family = family, schedule = schedule, layout = layout, tuned = tuned }
    end
  end
  return refusal.raise("no schedule with '%s' fits '%s': %s", override_text, key_text, reason)
end

return planner
