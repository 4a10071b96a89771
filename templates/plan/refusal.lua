-- A refusal is the planner's "no", as opposed to a fault in the templates.
local refusal = {}

local Refusal = {}

---@param format string
---@param ... any
function refusal.raise(format, ...)
  error(setmetatable({ reason = format:format(...) }, Refusal))
end

---Calls `action`, and returns its result or else nil and the reason it refused.
---@generic T
---@param action fun(...): T
---@param ... any
---@return T? result
---@return string? reason
function refusal.catch(action, ...)
  local ok, result = pcall(action, ...)
  if ok then
    return result
  end
  if getmetatable(result) ~= Refusal then
    error(result, 0)
  end
  return nil, result.reason
end

return refusal
