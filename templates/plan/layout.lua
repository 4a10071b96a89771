-- The part of a layout that every family works out alike.
local records = require("plan.record")
local refusal = require("plan.refusal")
local schedules = require("plan.schedule")

local common = {}

-- Tiles are stored in chunks of 64 columns (128 in e4m3), the 128 bytes that one swizzled row spans.
common.CHUNK_COLUMNS, common.ROW_BYTES = 64, 128

---@class TiledLayout: Layout
---@field operand_format string of the MMAs
---@field q_steps integer MMAs of Q K^T
---@field q_register_steps integer
---@field head_chunks integer
---@field value_chunks integer
---@field threads integer
---@field helper_threads integer of the small kernels before and after
---@field merged_rows integer
---@field overlap boolean? kernels start before their predecessor ends
---@field value_columns integer of V, in one block
---@field slices integer blocks that share out V's columns
---@field shares_columns boolean? slices or warpgroups do
---@field packs_heads boolean a block holds a KV head's query heads, and perhaps only a split of the keys
---@field halves_blocks boolean? in the last wave
---@field plans boolean? a kernel before may divide the batch by its lengths
---@field most_tracks integer of such a plan
---@field key_bytes integer that a key and its value take in memory
---@field streams_keys boolean? no other block will want its keys from L2
---@field transposes_ahead boolean a kernel before may transpose V
---@field has_tile_lists boolean blocks take their tiles from lists
---@field listers integer threads of the kernel that writes those
---@field bits_bytes integer? that it can save for a tile whose mask is computed
---@field deal "own"|"static"|"dynamic"|"ordered" how CTAs get their work; each is a file, work/deal_*.cu
---@field by_rows boolean? a thread holds one whole row of scores, and the output is in tensor memory
---@field stores_matrices boolean? staging may use stmatrix
---@field has_residual boolean a backward pass may follow, which wants what the rounding of the output drops
---@field checked boolean flasht_check_sequences runs first
---@field may_check_late boolean? or, in some calls, beside the main kernel
---@field trusts_workspace boolean the results depend on what the workspace holds
---@field block_groups string[][] Block's fields, by purpose
---@field block_fields string[]
---@field has_e4m3 boolean some input is e4m3
---@field staging_pitch integer bytes of the output's staging for each row
---@field reformatters integer? warps that transpose or widen e4m3 tiles
---@field may_fail boolean whether the softmax must be checked, and a block perhaps done again

---@param value integer
---@param divisor integer
---@return integer
function common.divide_up(value, divisor)
  return (value + divisor - 1) // divisor
end

---@param value integer
---@param step integer
---@return integer
function common.round_up(value, step)
  return step * common.divide_up(value, step)
end

---Each stage of a ring has two. `at.NAME_barriers` gets the offset of each ring's.
---@param budget Budget
---@param at table<string, integer>
---@param rings {[1]: string, [2]: integer}[] names and stages
function common.take_barriers(budget, at, rings)
  local bytes = 0
  for _, ring in ipairs(rings) do
    at[ring[1] .. "_barriers"], bytes = budget.used + bytes, bytes + 16 * ring[2]
  end
  budget:take("barriers", bytes)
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

---@param key Key
---@return integer columns that one MMA takes
local function depth(key)
  return key.e4m3 and 32 or 16
end

---Q's columns, padded to whole steps.
---@param key Key
---@return integer
function common.q_columns(key)
  return common.round_up(key.head_dim, depth(key))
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
    key.has_own_lengths and { "kv_start", "kv_length" },
    key.cache and not key.paged and { "cache_row" },
    layout.shares_columns and { "column", comment = "the first of V's and the output's" },
    layout.has_tile_lists and forward and { "whole_tiles", "listed_tiles" },
    layout.packs_heads and { "split", "first_tile", "tile_count", comment = "its share of the keys" },
    layout.halves_blocks and { "half", comment = "1 or 2, if the item is only that half" },
  }) do
    if group then
      table.insert(layout.block_groups, group)
      table.move(group, 1, #group, #layout.block_fields + 1, layout.block_fields)
    end
  end
end

---What the key's features mean for either pass.
---@param key Key
---@param schedule Schedule
---@param layout table
---@return TiledLayout
function common.add_features(key, schedule, layout)
  layout.has_tile_lists, layout.listers = key.features.have.mask, records.HELPER_THREADS
  if key.features.have.computes_mask then
    local rows, columns = schedule.block_m, schedule.block_n
    if key.pass == "backward" then
      rows, columns = columns, rows
    end
    layout.bits_bytes, layout.listers = 8 * rows * common.divide_up(columns, 64), 2 * layout.listers
  end
  layout.has_residual = not (key.cache or key.e4m3 or key.e4m3_kv)
  layout.checked = key.ragged or key.paged
  layout.trusts_workspace = key.pass == "backward" or key.features.have.uses_workspace or layout.has_tile_lists
    or layout.packs_heads or layout.transposes_ahead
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
  if schedule.q_registers % depth(key) ~= 0 then
    refusal.raise("q_registers=%d is no multiple of %d", schedule.q_registers, depth(key))
  end
  for _, feature in ipairs(key.features:with("check")) do
    feature.check(schedule)
  end
end

---@param key Key
---@param schedule Schedule
---@param sharers integer? warpgroups that share out V's columns, if blocks do not
---@param may_halve boolean? a block's warpgroups could work in separate CTAs
---@return TiledLayout
function common.begin(key, schedule, sharers, may_halve)
  check_choices(key, schedule)
  local value_columns = sharers and key.value_dim // sharers or common.value_columns(key)
  local chunk_columns = common.CHUNK_COLUMNS * depth(key) // 16
  local layout = {
    operand_format = key.e4m3 and "e4m3" or key.dtype,
    q_steps = common.q_columns(key) // depth(key),
    q_register_steps = schedule.q_registers // depth(key),
    head_chunks = common.divide_up(key.head_dim, chunk_columns),
    value_columns = value_columns,
    value_chunks = common.divide_up(value_columns, chunk_columns),
    slices = sharers and 1 or common.divide_up(key.value_dim, value_columns),
    shares_columns = value_columns < key.value_dim,
    merged_rows = records.MERGED_ROWS,
    may_fail = schedule.max == "frozen" or schedule.max == "surrogate",
    packs_heads = schedule.decode == "on",
    plans = key.cache and schedule.decode == "on",
    may_check_late = key.paged and (schedule.decode == "on" or not key.ragged),
    most_tracks = records.MOST_TRACKS,
    key_bytes = (key.head_dim + (key.latent and 0 or key.value_dim)) * ((key.e4m3 or key.e4m3_kv) and 1 or 2),
    streams_keys = key.cache and schedule.decode == "on" and key.shape ~= "mixed",
    transposes_ahead = (schedule.v_ahead or 0) > 0,
    has_e4m3 = key.e4m3 or key.e4m3_kv,
    staging_pitch = common.ROW_BYTES,
    halves_blocks = may_halve and schedule.decode == "off",
  }
  return common.add_features(key, schedule, layout)
end

---The choices that no family makes differently.
---Decoding waits for memory, and would gain nothing by a frozen maximum, unless it also has e4m3 to widen.
---@param key Key
---@param own Schedule the family's
---@return Schedule
function common.defaults(key, own)
  local lazy = key.shape == "decode" and not key.e4m3_kv or key.value_dim > 256
  return schedules.merge({
    max = lazy and "lazy" or "frozen",
    row_sum = "tensor",
    exp2_poly = 0,
    l2_mib = 16,
    decode = (key.shape == "decode" or key.shape == "mixed") and "on" or "off",
  }, own, key.features:schedule())
end

---Those that tuning may choose from. A feature knows better, since random inputs never make a frozen one fail.
---@param key Key
---@return string[]
function common.maxima(key)
  local wanted = key.features:schedule().max
  return wanted and { wanted } or { "lazy", "frozen" }
end

return common
