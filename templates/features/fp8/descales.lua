-- An e4m3 value is what is stored, times a descale for its head, or for its block of 128 rows.
local refusal = require("plan.refusal")

---@param schedule Schedule
local function check(schedule)
  if 128 % schedule.block_n ~= 0 then
    refusal.raise("a tile of %d keys would straddle the descales' blocks of 128", schedule.block_n)
  end
end

---@param key Key
---@return Feature?
return function(key)
  return (key.e4m3 or key.e4m3_kv) and {
    helpers = '${include("features/fp8/e4m3.cu")}',
    hooks = "features/fp8/descales.cu",
    caps_lengths = key.block_descales and not key.quantize,
    scales_output = key.block_descales,
    check = key.block_descales and check,
  }
end
