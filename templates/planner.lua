-- Decides everything about a kernel before a line of it is printed. Pure: no CUDA, no GPU.
local chips = require("chips")
local keys = require("key")
local refusal = require("refusal")
local schedules = require("schedule")
local tuning = require("tuning")

local planner = {}

---@class Family
---@field fields Field[]
---@field presets table<string, Schedule> what softmax=NAME stands for
---@field template string
---@field candidates fun(key: Key, overrides: Schedule, chip: Chip): Schedule[] the preferred first, the leanest last
---@field settle fun(key: Key, schedule: Schedule) makes definite the values that leave a choice to the family
---@field layout fun(key: Key, schedule: Schedule, chip: Chip): Layout or a refusal

---@class Layout
---@field registers Budget
---@field shared Budget
---@field tight boolean? it fits, but should be chosen only if it was measured or nothing else does
---@field output_columns integer
---@field sum_column integer? where the output's accumulators hold the row sum, if they do
---@field record string[] the lines of the launch record

---@class Plan
---@field key Key
---@field chip Chip
---@field family Family
---@field schedule Schedule
---@field layout Layout
---@field tuned boolean whether it starts from a row of the tuning table

---@type Field
local PRESET = { name = "softmax", choices = { "paper", "vector", "default" }, meaning = "a named set of fields" }

---@param key Key
---@param chip Chip
---@param override_text string
---@return string
local function family_name(key, chip, override_text)
  local wanted = override_text:match("%f[%w_]family=(%S*)") or chip.families[1]
  for _, name in ipairs(chip.families) do
    if name == wanted then
      return name
    end
  end
  return refusal.raise("family=%s is not valid: %s runs %s", wanted, key.arch, table.concat(chip.families, " or "))
end

---@param family Family
---@param text string
---@return Schedule
local function read_overrides(family, text)
  local fields = table.move(family.fields, 1, #family.fields, 1, {})
  fields[#fields + 1] = next(family.presets) and PRESET or nil
  local overrides = schedules.parse(fields, text)
  overrides = schedules.merge(family.presets[overrides.softmax] or {}, overrides)
  overrides.softmax = nil
  return overrides
end

---@param key_text string
---@param override_text string
---@return Plan
function planner.plan(key_text, override_text)
  local key = keys.parse(key_text)
  local chip = chips.by_name[key.arch]
    or refusal.raise("there are no kernels for %s; there are for %s", key.arch, table.concat(chips.names, ", "))
  if key.dtype == "bf16" and chip.capability < 80 then
    refusal.raise("%s has no bf16: use fp16", key.arch)
  end
  if (key.e4m3 or key.e4m3_kv) and key.pass == "backward" then
    refusal.raise("e4m3 has no backward pass")
  end
  local name = key.pass == "merge" and "merge" or family_name(key, chip, override_text)
  ---@type Family
  local family = key.pass == "backward" and require("backward.families")[name] or require(name .. ".family")
  local overrides = read_overrides(family, #family.fields > 0 and override_text or "")
  local candidates = family.candidates(key, overrides, chip)
  local row = key.pass == "forward" and tuning.find(key, name) or nil
  if row then
    table.insert(candidates, 1, schedules.merge(candidates[1], schedules.parse(family.fields, row)))
  end

  local last_resort, layout, reason
  for rank, candidate in ipairs(candidates) do
    local schedule, tuned = schedules.merge(candidate, overrides), row ~= nil and rank == 1
    family.settle(key, schedule)
    layout, reason = refusal.catch(family.layout, key, schedule, chip)
    if layout then
      local plan = { key = key, chip = chip, family = family, schedule = schedule, layout = layout, tuned = tuned }
      if tuned or not layout.tight then
        return plan
      end
      last_resort = last_resort or plan
    end
  end
  return last_resort or refusal.raise("no schedule with '%s' fits '%s': %s", override_text, key_text, reason)
end

return planner
