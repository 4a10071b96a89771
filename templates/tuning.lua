-- Schedules that measured faster than the one derived from the budgets.
local tuning = {}

-- Rows are "arch family head_dim value_dim mask shape" and serve both 16-bit types. Measured on an H100.
---@type table<string, string>
local ROWS = {
  ["sm_90 hopper 64 64 full long"] = "block_m=192 block_n=128 stages=3 q_stages=1 q_registers=0 turns=both",
}

---@param key Key
---@param family string
---@return string? fields
function tuning.find(key, family)
  local mask = key.causal and "causal" or "full"
  return ROWS[("%s %s %d %d %s %s"):format(key.arch, family, key.head_dim, key.value_dim, mask, key.shape)]
end

return tuning
