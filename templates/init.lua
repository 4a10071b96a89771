-- What the C host calls. Each function returns a table of strings, or nil and the reason for refusing.
local engine = require("engine")
local keys = require("plan.key")
local params = require("plan.params")
local planner = require("plan.planner")
local Ptx = require("ptx.layer")
local refusal = require("plan.refusal")
local schedules = require("plan.schedule")

---@param plan Plan
---@param key_text string
---@return table<string, any>
local function scope_of(plan, key_text)
  return {
    plan = plan,
    key = plan.key,
    key_text = key_text,
    features = plan.key.features,
    symbol = keys.symbol(plan.key),
    schedule = plan.schedule,
    schedule_text = schedules.format(plan.family.fields, plan.schedule),
    layout = plan.layout,
    params = params,
    ptx = Ptx.new(plan.chip),
  }
end

---@param template string
---@return fun(key_text: string, override_text: string, rows: Rows): table<string, string>?, string?
local function printer(template)
  return function(key_text, override_text, rows)
    local plan, reason = refusal.catch(planner.plan, key_text, override_text, rows)
    if not plan then
      return nil, reason
    end
    local scope = scope_of(plan, key_text)
    return {
      text = engine.render_file(template, scope) .. "\n",
      schedule = scope.schedule_text,
      record = table.concat(plan.layout.record, "\n") .. "\n",
      target = plan.target,
    }
  end
end

---@param key_text string
---@param override_text string
---@param rows Rows
---@return table<string, string>?, string?
local function list_candidates(key_text, override_text, rows)
  local candidates, reason = refusal.catch(require("plan.search").candidates, key_text, override_text, rows)
  local lines = {}
  for index, candidate in ipairs(candidates or {}) do
    lines[index] = ("%s %s\n"):format(candidate.role, candidate.schedule)
  end
  return candidates and { text = table.concat(lines) }, reason
end

return {
  candidates = list_candidates,
  plan = printer("plan/plan.txt.in"),
  kernel = printer("kernel.cu"),
  params_header = function()
    return { text = engine.render_file("plan/params.h.in", { params = params }) .. "\n" }
  end,
}
