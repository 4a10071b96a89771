-- Drops weights at random, after they have gone into the row's sum.
local refusal = require("plan.refusal")

---@param schedule Schedule
local function check(schedule)
  if schedule.row_sum == "ones" or schedule.row_sum == "mma" then
    refusal.raise("row_sum=%s would add up the weights after dropout: use row_sum=vector", schedule.row_sum)
  end
  if schedule.decode == "on" then
    refusal.raise("dropout draws for 16 rows of one head at a time: use decode=off")
  end
end

---@param key Key
---@return Feature?
return function(key)
  return key.dropout and {
    hooks = "features/dropout.cu",
    weight_gain = "params.dropout_gain",
    schedule = { row_sum = "vector", decode = "off" },
    most_rows = 128,
    registers = key.pass == "backward" and 0.5,
    check = check,
  }
end
