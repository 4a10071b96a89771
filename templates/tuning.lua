-- Schedules that measured faster than the one derived from the budgets.
local tuning = {}

-- Rows are "arch family head_dim value_dim mask shape", where "* *" stands for any mask, short or long.
-- They serve both 16-bit types. Measured on an H100.
---@type table<string, string>
local ROWS = {
  ["sm_90 ampere 128 128 * *"] = "block_m=128 block_n=48 warp_rows=32 ctas=2 stages=2 q_registers=0",
  ["sm_90 hopper 64 64 full long"] = "block_m=192 block_n=128 stages=3 q_stages=1 q_registers=0 turns=both",
}

---@param key Key
---@param family string
---@return string? fields
function tuning.find(key, family)
  local prefix = ("%s %s %d %d "):format(key.arch, family, key.head_dim, key.value_dim)
  return ROWS[prefix .. (key.causal and "causal " or "full ") .. key.shape]
    or key.shape ~= "decode" and ROWS[prefix .. "* *"] or nil
end

return tuning
