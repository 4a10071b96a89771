-- The part of a backward layout that all families work out alike: the workspace's slots and the small kernels.
local common = require("plan.layout")
local Record = require("plan.record")

local divide_up, CHUNK_COLUMNS, ROW_BYTES = common.divide_up, common.CHUNK_COLUMNS, common.ROW_BYTES
local STATISTICS = 3

local backward = {}

---@class BackwardLayout: TiledLayout
---@field has_gains boolean each block's dS is scaled to fit the dtype
---@field score_slices integer the first slices, which share out the rows of the scores
---@field statistics_bytes integer for a block
---@field piece_columns integer of dQ, for a warp or a warpgroup at a time
---@field pieces_across integer
---@field first_stores boolean the first tile to visit a block stores its dQ, and the others wait for that
---@field finishes_early boolean? every tile counts itself in a block's slot, so that its dQ can be rounded at once
---@field slot table<string, integer> offsets in a slot of the workspace, and its bytes
---@field key_sums_bytes integer for a split tile
---@field part_fields string[] Part's

---@param bytes integer
---@return integer
local function whole_lines(bytes)
  return common.round_up(bytes, ROW_BYTES)
end

---@param columns integer
---@return integer for one row of float32 sums
function backward.sum_bytes(columns)
  return 4 * common.round_up(columns, 16)
end

---@param schedule Schedule
---@return integer
function backward.score_slices(schedule)
  return math.min(schedule.slices or 1, schedule.block_m // 16)
end

---@param layout BackwardLayout
---@param key Key
---@param schedule Schedule
local function plan_workspace(layout, key, schedule)
  local row_tiles, slot = schedule.block_m // 16, { row_shares = layout.statistics_bytes }
  slot.ranks = slot.row_shares + 16 * divide_up(row_tiles, 4)
  slot.bytes = whole_lines(slot.ranks + 4 * row_tiles * layout.pieces_across)
  layout.slot = slot
  layout.key_sums_bytes = schedule.block_n * (backward.sum_bytes(key.head_dim) + backward.sum_bytes(key.value_dim))
    + whole_lines(2 * 4 * schedule.block_n // 16 * layout.slices)
end

---@param key Key
---@return string[]
local function part_fields(key)
  local fields = { "row", "head", "visits" }
  if key.features.have.most_keys then
    table.move({ "first_row", "last_row" }, 1, 2, #fields + 1, fields)
  end
  fields[#fields + 1] = key.features.have.orders_sums and "turn" or nil
  return fields
end

---@param key Key
---@param schedule Schedule
---@param piece_columns integer
---@return BackwardLayout
function backward.begin(key, schedule, piece_columns)
  local layout = common.add_features(key, schedule, {
    head_chunks = divide_up(key.head_dim, CHUNK_COLUMNS),
    value_chunks = divide_up(key.value_dim, CHUNK_COLUMNS),
    slices = schedule.slices or 1,
    score_slices = backward.score_slices(schedule),
    first_stores = key.features.have.orders_sums,
    has_gains = key.dtype == "fp16",
    statistics_bytes = 4 * STATISTICS * schedule.block_m + (key.dtype == "fp16" and ROW_BYTES or 0),
    piece_columns = math.min(piece_columns, key.head_dim),
    pieces_across = divide_up(key.head_dim, piece_columns),
    part_fields = part_fields(key),
  }) --[[@as BackwardLayout]]
  plan_workspace(layout, key, schedule)
  return layout
end

---@param layout BackwardLayout
---@param key Key
---@param schedule Schedule
---@param add_main fun(record: Record) what goes between the small kernels
---@return string[]
function backward.launch_record(layout, key, schedule, add_main)
  local record = Record.new(layout.overlap):workspace(key, 32, "fixed"):tiling(schedule, false, 1)
  local per_slot = ("grid=per_slot threads=%d shared=%d"):format(2 * schedule.block_m, schedule.block_m * ROW_BYTES)
  record:add("slots bytes=%d", layout.slot.bytes)
  record:add("sums row=%d tile=%d parts=%d", backward.sum_bytes(key.head_dim), layout.key_sums_bytes, schedule.parts)
  if layout.checked then
    record:helper("flasht_check_sequences", "per_sm")
  end
  record:launch("entry=flasht_prepare %s", per_slot)
  record:lists(layout)
  add_main(record)
  return record:launch("entry=flasht_finish %s", per_slot).lines
end

return backward
