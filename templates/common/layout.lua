-- The part of a layout that every family works out alike.
local records = require("common.record")
local refusal = require("refusal")

local common = {}

-- Tiles are stored in chunks of 64 columns, the 128 bytes that one swizzled row spans.
common.CHUNK_COLUMNS, common.ROW_BYTES = 64, 128

---@class TiledLayout: Layout
---@field q_steps integer 16-column steps of Q K^T
---@field q_register_steps integer
---@field head_chunks integer
---@field value_chunks integer
---@field threads integer
---@field helper_threads integer of the small kernels before and after
---@field merged_rows integer
---@field overlap boolean? kernels start before their predecessor ends
---@field value_columns integer of V, in one block
---@field slices integer blocks that share out V's columns
---@field packed boolean a block holds a KV head's query heads, and perhaps only a split of the keys
---@field listed boolean blocks take their tiles from lists
---@field masks string[] the functions that give the explicit masks, the coarser first
---@field modified boolean scores pass through modifiers
---@field bounded boolean a mask or bias limits how long a sequence can be
---@field block_groups string[][] Block's fields, by purpose
---@field block_fields string[]
---@field may_fail boolean whether the softmax must be checked, and a block perhaps done again

---@param value integer
---@param divisor integer
---@return integer
function common.divide_up(value, divisor)
  return (value + divisor - 1) // divisor
end

---Each of an SM's four quarters has 16,384 registers for the warps that it runs.
---@param threads integer
---@param ctas integer
---@return integer
function common.registers_per_thread(threads, ctas)
  return math.min(255, 512 // common.divide_up(threads // 32 * ctas, 4) // 8 * 8)
end

---@param chip Chip
---@param ctas integer
---@return integer
function common.shared_bytes_per_cta(chip, ctas)
  return (chip.shared_bytes + chip.reserved_bytes) // ctas - chip.reserved_bytes
end

---Q's columns, padded to whole 16-column steps.
---@param key Key
---@return integer
function common.q_columns(key)
  return 16 * common.divide_up(key.head_dim, 16)
end

---A thread's accumulators hold at most 256 columns. Wider values make two blocks, which overlap if need be.
---@param key Key
---@return integer
function common.value_columns(key)
  local chunks = common.divide_up(key.value_dim, 2 * common.CHUNK_COLUMNS)
  return key.value_dim <= 256 and key.value_dim or chunks * common.CHUNK_COLUMNS
end

---@param key Key
---@param layout TiledLayout
local function plan_block(key, layout)
  local forward = key.pass == "forward"
  layout.block_groups, layout.block_fields = {}, {}
  for _, group in ipairs({
    { "batch", "head", "row" },
    key.ragged and { "q_start", "q_length" },
    (key.ragged or key.cache) and { "kv_start", "kv_length" },
    key.cache and not key.paged and { "cache_row" },
    layout.slices > 1 and forward and { "column", comment = "the first of V's and the output's" },
    layout.listed and forward and { "whole_tiles", "listed_tiles" },
    layout.packed and { "split", "first_tile", "tile_count", comment = "its share of the keys" },
  }) do
    if group then
      table.insert(layout.block_groups, group)
      table.move(group, 1, #group, #layout.block_fields + 1, layout.block_fields)
    end
  end
end

---What the key's features mean for either pass.
---@param key Key
---@param layout table
---@return TiledLayout
function common.add_features(key, layout)
  layout.masks = { key.block_mask and "block_mask" or nil }
  layout.masks[#layout.masks + 1] = key.mask and "score_mask" or nil
  layout.listed = #layout.masks > 0
  layout.modified = key.softcap or key.alibi or key.bias
  layout.bounded = layout.listed or key.bias
  layout.helper_threads = records.HELPER_THREADS
  plan_block(key, layout)
  return layout
end

---@param key Key
---@param schedule Schedule
local function check_choices(key, schedule)
  if schedule.q_registers > common.q_columns(key) then
    refusal.raise("q_registers=%d is more than Q's %d columns", schedule.q_registers, common.q_columns(key))
  end
  if key.dropout and (schedule.row_sum == "ones" or schedule.row_sum == "mma") then
    refusal.raise("row_sum=%s would add up the weights after dropout: use row_sum=vector", schedule.row_sum)
  end
  if key.dropout and schedule.decode == "on" then
    refusal.raise("dropout draws for 16 rows of one head at a time: use decode=off")
  end
end

---@param key Key
---@param schedule Schedule
---@return TiledLayout
function common.begin(key, schedule)
  check_choices(key, schedule)
  local layout = {
    q_steps = common.q_columns(key) // 16,
    q_register_steps = schedule.q_registers // 16,
    head_chunks = common.divide_up(key.head_dim, common.CHUNK_COLUMNS),
    value_columns = common.value_columns(key),
    value_chunks = common.divide_up(common.value_columns(key), common.CHUNK_COLUMNS),
    slices = common.divide_up(key.value_dim, common.value_columns(key)),
    merged_rows = records.MERGED_ROWS,
    may_fail = schedule.max == "frozen" or schedule.max == "surrogate",
    packed = schedule.decode == "on",
  }
  return common.add_features(key, layout)
end

---The choices that no family makes differently.
---A bias, or ALiBi with no causal mask, may favour keys far from the first tile visited, so a frozen maximum would
---fail routinely. Decoding waits for memory, and would gain nothing by it.
---@param key Key
---@return Schedule
function common.defaults(key)
  local lazy = key.bias or key.alibi and not key.causal or key.shape == "decode" or key.value_dim > 256
  return {
    max = lazy and "lazy" or "frozen",
    row_sum = key.dropout and "vector" or "tensor",
    exp2_poly = 0,
    l2_mib = 16,
    decode = key.shape == "decode" and not key.dropout and "on" or "off",
  }
end

return common
