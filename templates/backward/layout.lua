-- Places a backward schedule of either family: registers, shared memory, the workspace's slots and the launches.
local Budget = require("budget")
local common = require("common.layout")
local keys = require("key")
local Record = require("common.record")
local refusal = require("refusal")

local divide_up, CHUNK_COLUMNS, ROW_BYTES = common.divide_up, common.CHUNK_COLUMNS, common.ROW_BYTES
local STATISTICS = 3
local OTHER_REGISTERS = { hopper = 26, ampere = 40 }
local SPARE_REGISTERS = { hopper = 0, ampere = 20 }

---@class BackwardLayout: TiledLayout
---@field warps integer that compute
---@field key_columns integer a warp's share of dK; value_columns is that of dV
---@field q_chunks integer in shared memory, where slices may need more than the tensor has
---@field d_out_chunks integer
---@field piece_columns integer of dQ, for a warp or a warpgroup at a time
---@field pieces_across integer
---@field producer_registers integer?
---@field slot table<string, integer> offsets in a slot of the workspace, and its bytes
---@field at table<string, integer> shared-memory offsets

---@param key Key
---@param schedule Schedule
---@param chip Chip
local function check_choices(key, schedule, chip)
  if key.cache then
    refusal.raise("a KV cache has no backward pass")
  end
  if math.max(key.head_dim, key.value_dim) > 256 then
    refusal.raise("the backward pass takes head dimensions up to 256")
  end
  if schedule.family == "hopper" and schedule.block_n * schedule.slices > 128 then
    refusal.raise("block_n x slices is over 128, which is more than two warpgroups")
  end
  if schedule.block_n % (schedule.warp_keys or 16) ~= 0 then
    refusal.raise("block_n=%d is no multiple of warp_keys=%d", schedule.block_n, schedule.warp_keys)
  end
  if chip.capability < 80 and (schedule.mma_k > 8 or schedule.copies == "async") then
    refusal.raise("%s has no cp.async or MMA of depth 16: it needs copies=plain mma_k=8", key.arch)
  end
end

---@param layout BackwardLayout
---@param key Key
---@param schedule Schedule
local function plan_columns(layout, key, schedule)
  local function share(columns)
    local chunks = divide_up(columns, CHUNK_COLUMNS * schedule.slices)
    return schedule.slices == 1 and columns or chunks * CHUNK_COLUMNS, chunks * schedule.slices
  end
  layout.key_columns, layout.q_chunks = share(key.head_dim)
  layout.value_columns, layout.d_out_chunks = share(key.value_dim)

  -- Warps of the Ampere family take a piece each, so pieces narrow until there are enough.
  local columns = CHUNK_COLUMNS
  local function too_few()
    return schedule.block_m // 16 * divide_up(key.head_dim, columns) < layout.warps
  end
  while schedule.family == "ampere" and columns > 16 and too_few() do
    columns = columns // 2
  end
  layout.piece_columns = math.min(columns, key.head_dim)
  layout.pieces_across = divide_up(key.head_dim, columns)
end

---@param layout BackwardLayout
---@param key Key
---@param schedule Schedule
local function plan_registers(layout, key, schedule)
  local limit = common.registers_per_thread(layout.threads, schedule.ctas or 1)
  if schedule.family == "hopper" and layout.warps > 4 then
    limit, layout.producer_registers = 240, 24
  end
  local budget, tiles = Budget.new("registers per thread", limit), (schedule.warp_keys or 16) // 16
  budget:take("dK and dV", tiles * (layout.key_columns + layout.value_columns) // 2)
  budget:take("scores and dP", tiles * schedule.block_m)
  budget:take("modifiers", (layout.modified or key.dropout) and schedule.block_m // 4 or 0)
  budget:take("other (estimate)", OTHER_REGISTERS[schedule.family])
  budget:enforce("lower block_m or warp_keys, or set slices=2")
  layout.registers, layout.tight = budget, budget.used + SPARE_REGISTERS[schedule.family] > limit
end

---@param layout BackwardLayout
---@param schedule Schedule
---@param chip Chip
local function plan_shared_memory(layout, schedule, chip)
  local budget = Budget.new("bytes of shared memory", common.shared_bytes_per_cta(chip, schedule.ctas or 1))
  local key_chunk, row_ring = schedule.block_n * ROW_BYTES, schedule.stages * schedule.block_m * ROW_BYTES
  local gradient_chunks = divide_up(schedule.block_m, CHUNK_COLUMNS) * (schedule.family == "hopper" and 2 or 1)
  local at = {}
  at.k = budget:take("K", layout.head_chunks * key_chunk)
  at.v = budget:take("V", layout.value_chunks * key_chunk)
  at.q = budget:take("Q", layout.q_chunks * row_ring)
  at.d_out = budget:take("dO", layout.d_out_chunks * row_ring)
  at.gradients = budget:take("dS, then dK and dV", math.max(gradient_chunks, schedule.slices) * key_chunk)
  at.statistics = budget:take("statistics", schedule.stages * 4 * STATISTICS * schedule.block_m)
  at.barriers = budget:take("barriers", schedule.family == "hopper" and 32 * (1 + schedule.stages) or 0)
  at.ticket = budget:take("ticket", 16)
  budget:enforce("lower block_m, block_n or stages")
  layout.shared, layout.at = budget, at
end

---@param layout BackwardLayout
---@param key Key
---@param schedule Schedule
local function plan_slot(layout, key, schedule)
  local function aligned(bytes)
    return divide_up(bytes, ROW_BYTES) * ROW_BYTES
  end
  local row_tiles, slot = schedule.block_m // 16, { sink_shares = 4 * STATISTICS * schedule.block_m }
  slot.turns = aligned(slot.sink_shares + 4 * row_tiles)
  slot.sums = aligned(slot.turns + 4 * row_tiles * layout.pieces_across)
  slot.bytes = slot.sums + 4 * schedule.block_m * key.head_dim
  layout.slot = slot
end

---@param layout BackwardLayout
---@param key Key
---@param schedule Schedule
---@return string[]
local function launch_record(layout, key, schedule)
  local block_m, block_n = schedule.block_m, schedule.block_n
  local record = Record.new():workspace(key, 16):tiling(schedule, false, 1):add("slots bytes=%d", layout.slot.bytes)
  if schedule.family == "hopper" then
    record:map("q", block_m):map("k", block_n):map("v", block_n):map("d_out", block_m)
  end
  local per_slot = ("grid=per_slot threads=%d shared=%d"):format(2 * block_m, block_m * ROW_BYTES)
  record:launch("entry=flasht_prepare %s", per_slot)
  if layout.listed then
    record:helper("flasht_list_tiles", "per_list")
  end
  record:launch("entry=%s grid=per_key_tile threads=%d shared=%d", keys.symbol(key), layout.threads, layout.shared.used)
  return record:launch("entry=flasht_finish %s", per_slot).lines
end

---@param key Key
---@param schedule Schedule
---@param chip Chip
---@return BackwardLayout
return function(key, schedule, chip)
  check_choices(key, schedule, chip)
  local layout = common.add_features(key, {
    head_chunks = divide_up(key.head_dim, CHUNK_COLUMNS),
    value_chunks = divide_up(key.value_dim, CHUNK_COLUMNS),
    slices = schedule.slices,
    warps = schedule.block_n // (schedule.warp_keys or 16) * schedule.slices,
  }) --[[@as BackwardLayout]]
  layout.threads = 32 * layout.warps + (schedule.family == "hopper" and 128 or 0)
  plan_columns(layout, key, schedule)
  plan_registers(layout, key, schedule)
  plan_shared_memory(layout, schedule, chip)
  plan_slot(layout, key, schedule)
  layout.record = launch_record(layout, key, schedule)
  return layout
end
