-- A schedule says how a kernel computes. This reads and prints its fields; families declare them.
local refusal = require("plan.refusal")

local schedules = {}

---@alias Schedule table<string, integer|string>

---@class Field
---@field name string
---@field meaning string
---@field choices string[]? for a named choice; otherwise the field is an integer
---@field least integer?
---@field most integer?
---@field step integer?

---@param text string
---@return {name: string, value: string}[]
function schedules.split(text)
  local list = {}
  for name, value in text:gmatch("([^%s=]+)=(%S*)") do
    list[#list + 1] = { name = name, value = value }
  end
  return list
end

---@param field Field
---@return string
local function allowed_values(field)
  if field.choices then
    return "one of " .. table.concat(field.choices, ", ")
  end
  local kind = field.step and "a multiple of " .. field.step or "an integer"
  return ("%s from %d to %d"):format(kind, field.least, field.most)
end

---@param field Field
---@param text string
---@return integer|string|nil
local function read_value(field, text)
  for _, choice in ipairs(field.choices or {}) do
    if choice == text then
      return choice
    end
  end
  local value = not field.choices and text:match("^%d+$") and math.tointeger(tonumber(text))
  if value and value >= field.least and value <= field.most and value % (field.step or 1) == 0 then
    return value
  end
end

---@param text string
---@return string text with block_size=MxN written out as block_m and block_n
local function expand_block_size(text)
  return (text:gsub("%f[%w_]block_size=(%S*)", function(size)
    local rows, columns = size:match("^(%d+)x(%d+)$")
    if not rows then
      refusal.raise("block size '%s' is not ROWSxKEYS, such as 128x64", size)
    end
    return ("block_m=%s block_n=%s"):format(rows, columns)
  end))
end

---@param fields Field[]
---@param text string name=value pairs
---@return Schedule
function schedules.parse(fields, text)
  local by_name, names, schedule = {}, {}, {}
  for index, field in ipairs(fields) do
    by_name[field.name], names[index] = field, field.name
  end
  for _, pair in ipairs(schedules.split(expand_block_size(text))) do
    local field = by_name[pair.name]
    if not field then
      refusal.raise("'%s' is not a schedule field; the fields are %s", pair.name, table.concat(names, ", "))
    end
    local value = read_value(field, pair.value)
      or refusal.raise("%s=%s is not valid: %s is %s", pair.name, pair.value, pair.name, allowed_values(field))
    if (schedule[pair.name] or value) ~= value then
      refusal.raise("%s is given as both %s and %s", pair.name, schedule[pair.name], value)
    end
    schedule[pair.name] = value
  end
  return schedule
end

---@param fields Field[]
---@param schedule Schedule
---@return string
function schedules.format(fields, schedule)
  local parts = {}
  for index, field in ipairs(fields) do
    parts[index] = field.name .. "=" .. schedule[field.name]
  end
  return table.concat(parts, " ")
end

---@param fields Field[]
---@param schedule Schedule
---@return boolean whether each value that it has is one that its field allows
function schedules.within(fields, schedule)
  for _, field in ipairs(fields) do
    if schedule[field.name] and not read_value(field, tostring(schedule[field.name])) then
      return false
    end
  end
  return true
end

---@param ... Schedule later ones win
---@return Schedule
function schedules.merge(...)
  local merged = {}
  for _, schedule in ipairs({ ... }) do
    for name, value in pairs(schedule) do
      merged[name] = value
    end
  end
  return merged
end

---Every combination of the listed values, with the first axis changing slowest.
---@param axes {[1]: string, [2]: (integer|string)[]}[]
---@return Schedule[]
function schedules.combinations(axes)
  local combinations = { {} }
  for _, axis in ipairs(axes) do
    local extended = {}
    for _, partial in ipairs(combinations) do
      for _, value in ipairs(axis[2]) do
        extended[#extended + 1] = schedules.merge(partial, { [axis[1]] = value })
      end
    end
    combinations = extended
  end
  return combinations
end

---@param names string[]
---@param rows integer[][]
---@return Schedule[]
function schedules.tabulate(names, rows)
  local list = {}
  for index, row in ipairs(rows) do
    list[index] = {}
    for column, name in ipairs(names) do
      list[index][name] = row[column]
    end
  end
  return list
end

---Each of the listed values by itself.
---@param axes {[1]: string, [2]: (integer|string)[]}[]
---@return Schedule[]
function schedules.singles(axes)
  local singles = {}
  for _, axis in ipairs(axes) do
    for _, value in ipairs(axis[2]) do
      singles[#singles + 1] = { [axis[1]] = value }
    end
  end
  return singles
end

return schedules
