-- The part of a layout that every family works out alike.
local params = require("params")
local refusal = require("refusal")

local common = {}

-- Tiles are stored in chunks of 64 columns, the 128 bytes that one swizzled row spans.
common.CHUNK_COLUMNS, common.ROW_BYTES = 64, 128

---@class TiledLayout: Layout
---@field q_steps integer 16-column steps of Q K^T
---@field q_register_steps integer
---@field head_chunks integer
---@field value_chunks integer
---@field prepare_threads integer
---@field may_fail boolean whether the softmax must be checked, and a block perhaps done again

---@param value integer
---@param divisor integer
---@return integer
function common.divide_up(value, divisor)
  return (value + divisor - 1) // divisor
end

---Q's columns, padded to whole 16-column steps.
---@param key Key
---@return integer
function common.q_columns(key)
  return 16 * common.divide_up(key.head_dim, 16)
end

---@param key Key
---@param schedule Schedule
---@return TiledLayout
function common.begin(key, schedule)
  local q_columns = common.q_columns(key)
  if schedule.q_registers > q_columns then
    refusal.raise("q_registers=%d is more than Q's %d columns", schedule.q_registers, q_columns)
  end
  return {
    q_steps = q_columns // 16,
    q_register_steps = schedule.q_registers // 16,
    head_chunks = common.divide_up(key.head_dim, common.CHUNK_COLUMNS),
    value_chunks = common.divide_up(key.value_dim, common.CHUNK_COLUMNS),
    prepare_threads = key.ragged and 256 or 32,
    may_fail = schedule.max == "frozen" or schedule.max == "surrogate",
  }
end

---With no causal mask, ALiBi favours keys far from the first tile visited, so a frozen maximum would fail routinely.
---@param key Key
---@return string
function common.default_max(key)
  return key.alibi and not key.causal and "lazy" or "frozen"
end

---The lines that open a launch record.
---@param key Key
---@param workspace_bytes integer
---@return string[]
function common.begin_record(key, workspace_bytes)
  local record = { ("params bytes=%d"):format(params.bytes) }
  workspace_bytes = key.instrument and 32 or workspace_bytes
  if key.ragged then
    record[2] = "workspace rule=per_sequence bytes=36 each=4"
  elseif workspace_bytes > 0 then
    record[2] = ("workspace rule=fixed bytes=%d"):format(workspace_bytes)
  end
  return record
end

---The launch that counts a ragged batch's blocks, and clears the rows outside its sequences.
---@param layout TiledLayout
---@param schedule Schedule
---@return string
function common.ragged_launch(layout, schedule)
  return ("launch entry=flasht_prepare grid=per_sm block_m=%d threads=%d shared=%d")
    :format(schedule.block_m, layout.prepare_threads, 4 * layout.prepare_threads)
end

return common
