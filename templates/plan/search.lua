-- Lists the schedules that `flasht tune` tries for a key.
local planner = require("plan.planner")
local refusal = require("plan.refusal")
local schedules = require("plan.schedule")

local search = {}

---What a family offers to the search. The planner fits the fields that an entry leaves out.
---@class Space
---@field blocks Schedule[] how rows are shared out; each is tried with its widest tiles
---@field widths integer[] values of block_n, the widest first
---@field styles Schedule[] each is tried with each of those tilings
---@field steps Schedule[] changes to the schedule in force

---@alias Role "plain"|"derived"|"current"|"vector"|"other"

---@class Candidate
---@field role Role
---@field schedule string every field

local WIDTHS_FOR_A_BLOCK, WIDTHS_WITHOUT_TENSOR_SOFTMAX = 4, 2

-- Where a step does not fit, these give way.
local BUFFERS = { "stages", "q_stages", "q_registers", "kv_stages", "d_out_stages", "gradient_stages", "piece_stages" }

---@class Listing
---@field current Plan
---@field fixed Schedule what the caller's overrides settle
---@field seen table<string, boolean>
---@field found Candidate[]
local Listing = {}
Listing.__index = Listing

---@param plan Plan?
---@param role Role?
---@return Plan? plan
function Listing:add(plan, role)
  local text = plan and schedules.format(plan.family.fields, plan.schedule)
  if text and not self.seen[text] then
    role = role or plan.schedule.row_sum == "vector" and "vector" or "other"
    self.seen[text], self.found[#self.found + 1] = true, { role = role, schedule = text }
  end
  return plan
end

---@param wanted Schedule
---@param role Role?
---@return Plan? plan if it is feasible
function Listing:try(wanted, role)
  wanted = schedules.merge(wanted, self.fixed)
  local in_range = schedules.within(self.current.family.fields, wanted)
  return self:add(in_range and refusal.catch(planner.fit, self.current, wanted) or nil, role)
end

---@param step Schedule
function Listing:try_step(step)
  local looser = schedules.merge(self.current.schedule)
  for _, name in ipairs(BUFFERS) do
    looser[name] = nil
  end
  if not self:try(schedules.merge(self.current.schedule, step)) then
    self:try(schedules.merge(looser, step))
  end
end

---@param space Space
---@param style Schedule
---@param most integer widths for each block
function Listing:try_tilings(space, style, most)
  for _, block in ipairs(space.blocks) do
    local left = most
    for _, width in ipairs(space.widths) do
      if left > 0 and self:try(schedules.merge(block, style, { block_n = width })) then
        left = left - 1
      end
    end
  end
end

---The first three are the plain schedule, the derived one and the one in force, as far as those differ. Where a
---chip has an unproven family, the rest are of that one.
---@param key_text string
---@param override_text string
---@param rows Rows
---@return Candidate[]
function search.candidates(key_text, override_text, rows)
  local current = planner.plan(key_text, override_text, rows)
  local usual = refusal.catch(planner.plan, key_text, override_text, {}) or current
  local family = current.family
  if not family.space then
    refusal.raise("'%s' has no schedule to tune", key_text)
  end
  local fixed = current.fallback and {} or planner.read_overrides(family, override_text, current.key)
  local listing = setmetatable({ current = usual, fixed = fixed, seen = {}, found = {} }, Listing)
  listing:add(planner.fit(usual, (planner.read_overrides(usual.family, "start=plain", current.key))), "plain")
  listing:try({}, "derived")
  listing.current = listing:add(current, "current")

  local unproven = not override_text:find("=") and current.chip.unproven
  local challenger = unproven and planner.plan(key_text, "family=" .. unproven, rows)
  if challenger and not challenger.fallback then
    current, family, listing.current = challenger, challenger.family, listing:add(challenger)
  end
  local space = family.space(current.key, current.schedule)
  for _, step in ipairs(space.steps) do
    listing:try_step(step)
  end
  for _, style in ipairs(space.styles) do
    listing:try_tilings(space, style, WIDTHS_FOR_A_BLOCK)
  end
  if family.presets.vector then
    listing:try_tilings(space, family.presets.vector, WIDTHS_WITHOUT_TENSOR_SOFTMAX)
  end
  return listing.found
end

return search
