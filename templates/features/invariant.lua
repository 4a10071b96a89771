-- A row's bits depend only on its own query, keys and values. So every kernel that the row may meet has the same tiles,
-- and takes the same step on each, whatever its other rows hold. The host sees to it that no keys are split.

---@param key Key
---@param family string
---@return integer
local function tile_keys(key, family)
  local is_wide, is_narrow = math.max(key.head_dim, key.value_dim) > 256, key.head_dim + key.value_dim <= 256
  local keys = is_wide and 32 or is_narrow and not key.bias and 128 or 64
  return family == "ampere" and keys // 2 or keys
end

---@param key Key
---@return Feature?
return function(key)
  return key.invariant and {
    isolates_rows = true,
    pins = function(family)
      local pins = { block_n = tile_keys(key, family), max = "running", row_sum = "tensor", exp2_poly = 0 }
      pins.tensor_share = family == "ampere" and 0 or nil
      return pins
    end,
  }
end
