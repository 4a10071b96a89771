-- Itemized use of a scarce resource: a thread's registers or a CTA's shared memory.
local refusal = require("plan.refusal")

---@class Budget
---@field resource string
---@field limit integer
---@field used integer
---@field items {name: string, amount: integer}[]
local Budget = {}
Budget.__index = Budget

---@param resource string a plural, such as "bytes of shared memory"
---@param limit integer
---@return Budget
function Budget.new(resource, limit)
  return setmetatable({ resource = resource, limit = limit, used = 0, items = {} }, Budget)
end

---@param name string
---@param amount integer
---@return integer offset
function Budget:take(name, amount)
  local offset = self.used
  if amount > 0 then
    self.items[#self.items + 1] = { name = name, amount = amount }
    self.used = offset + amount
  end
  return offset
end

---@param remedy string
function Budget:enforce(remedy)
  if self.used <= self.limit then
    return
  end
  local parts = {}
  for index, item in ipairs(self.items) do
    parts[index] = item.name .. " " .. item.amount
  end
  refusal.raise("it needs %d %s (%s) and has %d; %s",
    self.used, self.resource, table.concat(parts, ", "), self.limit, remedy)
end

return Budget
