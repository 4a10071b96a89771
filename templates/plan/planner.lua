-- Decides everything about a kernel before a line of it is printed. Pure: no CUDA, no GPU.
local chips = require("plan.chips")
local keys = require("plan.key")
local refusal = require("plan.refusal")
local schedules = require("plan.schedule")

local planner = {}

---@class Family
---@field fields Field[]
---@field presets table<string, Schedule> what softmax=NAME stands for
---@field template string
---@field candidates fun(key: Key, overrides: Schedule, chip: Chip): Schedule[] the preferred first, the leanest last
---@field settle fun(key: Key, schedule: Schedule) makes definite the values that leave a choice to the family
---@field layout fun(key: Key, schedule: Schedule, chip: Chip): Layout or a refusal
---@field takes (fun(key: Key, override_text: string): boolean)? if not, the chip's next family is the default
---@field declines (fun(key: Key): string?)? why it cannot take the key, which then falls to the chip's first family
---@field space (fun(key: Key, current: Schedule): Space)? what `flasht tune` tries

---@class Layout
---@field registers Budget
---@field shared Budget
---@field tensor_memory Budget?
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
---@field target string what NVRTC compiles for
---@field origin string? the row of a tuning table that it starts from
---@field fallback string? why it is not of the family that was asked for

---@class Row
---@field key string
---@field fields string
---@field origin string its table and line

---What the tuning tables have for a key, the user's first. `plainer` has those of keys that lack some of its features.
---@alias Rows {[integer]: Row, plainer: Row[]?}

---@type Field
local PRESET = { name = "softmax", choices = { "paper", "vector", "default" }, meaning = "a named set of fields" }

---@type Field
local START = { name = "start", choices = { "tuned", "derived", "plain" }, meaning = "what the overrides change" }

---@param key Key
---@param name string
---@return Family
local function family_of(key, name)
  return require(("%s.%s.family"):format(key.pass, name))
end

---@param key Key
---@param chip Chip
---@param override_text string
---@return string
local function family_name(key, chip, override_text)
  local wanted = override_text:match("%f[%w_]family=(%S*)")
  local names = chip.families[key.pass]
  for _, name in ipairs(names) do
    local takes = family_of(key, name).takes
    if name == wanted or not wanted and (not takes or takes(key, override_text)) then
      return name
    end
  end
  return refusal.raise("family=%s is not valid: %s runs %s", wanted, key.arch, table.concat(names, " or "))
end

---@param key Key
---@param family Family whose first field is its name
---@param overrides Schedule
---@return Schedule
local function pinned(key, family, overrides)
  return family.fields[1] and key.features:pin(family.fields[1].choices[1], overrides) or overrides
end

---@param family Family
---@param text string
---@param key Key? whose features' pins a preset yields to
---@return Schedule overrides with presets written out
---@return string start
function planner.read_overrides(family, text, key)
  local fields = table.move(family.fields, 1, #family.fields, 1, {})
  fields[#fields + 1] = next(family.presets) and PRESET or nil
  fields[#fields + 1] = START
  local given = schedules.parse(fields, text)
  local preset = given.softmax or given.start == "plain" and "vector"
  local overrides = schedules.merge(family.presets[preset] or {}, key and pinned(key, family, {}) or {}, given)
  overrides.softmax, overrides.start = nil, nil
  return overrides, given.start --[[@as string]] or "tuned"
end

---Takes the family's first candidate that fits with these fields, or refuses.
---@param task {key: Key, chip: Chip, family: Family}
---@param overrides Schedule
---@return Plan
function planner.fit(task, overrides)
  local key, chip, family = task.key, task.chip, task.family
  local last_resort, layout, reason
  overrides = pinned(key, family, overrides)
  for _, candidate in ipairs(family.candidates(key, overrides, chip)) do
    local schedule = schedules.merge(candidate, overrides)
    family.settle(key, schedule)
    layout, reason = refusal.catch(family.layout, key, schedule, chip)
    if layout then
      local plan = { key = key, chip = chip, family = family, schedule = schedule, layout = layout }
      plan.target = layout.tensor_memory and key.arch .. "a" or chip.target
      if not layout.tight then
        return plan
      end
      last_resort = last_resort or plan
    end
  end
  return last_resort or refusal.raise("%s", reason)
end

---@generic T
---@param row Row
---@param action fun(...): T
---@param ... any
---@return T
local function blaming(row, action, ...)
  local result, reason = refusal.catch(action, ...)
  return result or refusal.raise("%s: %s", row.origin, reason)
end

---@param task {key: Key, chip: Chip, family: Family}
---@param row Row
---@return Plan
local function fit_row(task, row)
  return blaming(row, planner.fit, task, blaming(row, planner.read_overrides, task.family, row.fields))
end

---A row yields to overrides that do not fit it, and to other tile sizes: its other fields were chosen for its own.
---@param tuned Plan
---@param origin string
---@param overrides Schedule
---@return Plan?
local function override(tuned, origin, overrides)
  local wanted = schedules.merge(tuned.schedule, overrides)
  local same_tiles = wanted.block_m == tuned.schedule.block_m and wanted.block_n == tuned.schedule.block_n
  local plan = same_tiles and refusal.catch(planner.fit, tuned, wanted) or nil
  if plan then
    plan.origin = origin
  end
  return plan
end

---A plainer key's row serves with what the further features prefer, if it still fits and is exact.
---@param task {key: Key, chip: Chip, family: Family}
---@param row Row
---@return Plan?
local function adapt_row(task, row)
  local plainer = { key = keys.parse(row.key), chip = task.chip, family = task.family }
  local tuned = fit_row(plainer, row)
  local features = task.key.features:beyond(plainer.key.features)
  local plan = refusal.catch(planner.fit, task, schedules.merge(tuned.schedule, features:schedule()))
  local suits = plan and (tuned.layout.tight or not plan.layout.tight)
    and features:suit_blocks_of(plan.schedule.block_m) and (plan.schedule.tensor_share or 0) == 0
  return suits and plan or nil
end

---@param task {key: Key, chip: Chip, family: Family}
---@param name string of the family
---@param rows Rows
---@return Plan? plan
---@return string? origin
local function follow_rows(task, name, rows)
  local function is_ours(row)
    return blaming(row, family_name, task.key, task.chip, row.fields) == name
  end
  for _, row in ipairs(rows) do
    if is_ours(row) then
      return fit_row(task, row), row.origin
    end
  end
  local nearest, origin, most_words = nil, nil, 0
  for _, row in ipairs(rows.plainer or {}) do
    local words = #schedules.split(row.key)
    local plan = words > most_words and is_ours(row) and adapt_row(task, row)
    if plan then
      nearest, origin, most_words = plan, row.origin .. ", which is for a plainer key", words
    end
  end
  return nearest, origin
end

---Only a row for this very key shows that the unproven family has run. Overrides are meant for the usual one.
---@param key Key
---@param chip Chip
---@param override_text string
---@param rows Rows
---@return string name
---@return string override_text which is for that family
---@return string? fallback
local function choose_family(key, chip, override_text, rows)
  local name = family_name(key, chip, override_text)
  for _, row in ipairs(override_text:find("=") and {} or rows) do
    name = row.fields:match("%f[%w_]family=(%S*)") == chip.unproven and chip.unproven or name
  end
  local declines = family_of(key, name).declines
  local reason = declines and declines(key)
  if not reason then
    return name, override_text
  end
  local usual, given = chip.families[key.pass][1], override_text:match("%f[%w_]start=%S*") or ""
  return usual, given, ("%s, and not %s: %s"):format(usual, name, reason)
end

---@param key_text string
---@param override_text string
---@param rows Rows?
---@return Plan
function planner.plan(key_text, override_text, rows)
  local key = keys.parse(key_text)
  local chip = chips.by_name[key.arch]
    or refusal.raise("there are no kernels for %s; there are for %s", key.arch, table.concat(chips.names, ", "))
  if key.dtype == "bf16" and chip.capability < 80 then
    refusal.raise("%s has no bf16: use fp16", key.arch)
  end
  local name, fallback
  if key.pass ~= "merge" then
    name, override_text, fallback = choose_family(key, chip, override_text, rows or {})
  end
  local family = name and family_of(key, name) or require("merge.family")
  local overrides, start = planner.read_overrides(family, #family.fields > 0 and override_text or "", key)
  local task = { key = key, chip = chip, family = family }
  local tuned, origin = follow_rows(task, name, start == "tuned" and rows or {})
  local plan, reason = tuned and override(tuned, origin, overrides), nil
  if not plan then
    plan, reason = refusal.catch(planner.fit, task, overrides)
  end
  plan = plan or refusal.raise("no schedule with '%s' fits '%s': %s", override_text, key_text, reason)
  plan.fallback = fallback
  return plan
end

return planner
