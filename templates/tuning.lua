-- Schedules that measured faster than the one derived from the budgets.
local tuning = {}

-- A row serves the keys that have its fields' values, and the first such row wins. Measured on an H100.
---@type {family: string, key: table<string, any>, fields: string}[]
local ROWS = {
  { family = "ampere", key = { head_dim = 128, shape = "short" },
    fields = "block_m=128 block_n=48 warp_rows=32 ctas=2 stages=2 q_registers=0" },
  { family = "ampere", key = { head_dim = 128, shape = "long" },
    fields = "block_m=128 block_n=48 warp_rows=32 ctas=2 stages=2 q_registers=0" },
  { family = "hopper", key = { head_dim = 64, dtype = "fp16", causal = false, shape = "long" },
    fields = "block_m=192 block_n=128 stages=3 q_stages=1 q_registers=0 turns=both" },
  { family = "hopper", key = { head_dim = 128, paged = false, shape = "decode" }, fields = "block_n=32 stages=3" },
}

---@param key Key
---@param family string
---@return string? fields
function tuning.find(key, family)
  for _, row in ipairs(ROWS) do
    local serves = key.arch == "sm_90" and key.value_dim == key.head_dim and row.family == family
      and key.e4m3 == (row.key.e4m3 or false) and key.e4m3_kv == (row.key.e4m3_kv or false)
    for name, value in pairs(row.key) do
      serves = serves and key[name] == value
    end
    if serves then
      return row.fields
    end
  end
end

return tuning
