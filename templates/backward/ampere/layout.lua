-- Places a backward schedule of the Ampere family: columns, registers and shared memory.
local backward = require("backward.layout")
local Budget = require("plan.budget")
local common = require("plan.layout")
local keys = require("plan.key")
local refusal = require("plan.refusal")

local divide_up, CHUNK_COLUMNS, ROW_BYTES = common.divide_up, common.CHUNK_COLUMNS, common.ROW_BYTES
local OTHER_REGISTERS, SPARE_REGISTERS = 40, 20

---@class AmpereBackwardLayout: BackwardLayout
---@field key_columns integer a warp's share of dK; value_columns is that of dV
---@field q_chunks integer in shared memory, where slices may need more than the tensor has
---@field d_out_chunks integer
---@field drawn_at integer where one thread tells the others what it drew
---@field at table<string, integer> shared-memory offsets

---@param key Key
---@param schedule Schedule
---@param chip Chip
local function check_choices(key, schedule, chip)
  if schedule.block_n % schedule.warp_keys ~= 0 then
    refusal.raise("block_n=%d is no multiple of warp_keys=%d", schedule.block_n, schedule.warp_keys)
  end
  if schedule.block_m % (16 * backward.score_slices(schedule)) ~= 0 then
    refusal.raise("block_m=%d is no multiple of 16 x slices", schedule.block_m)
  end
  -- Each slice's results leave through a chunk of K or V.
  if schedule.slices > divide_up(key.head_dim, CHUNK_COLUMNS) + divide_up(key.value_dim, CHUNK_COLUMNS) then
    refusal.raise("the heads are too narrow for slices=%d", schedule.slices)
  end
  if chip.capability < 80 and (schedule.mma_k > 8 or schedule.copies == "async") then
    refusal.raise("%s has no cp.async or MMA of depth 16: it needs copies=plain mma_k=8", key.arch)
  end
end

---Each warp takes a piece of dQ, so pieces narrow until there are enough.
---@param key Key
---@param schedule Schedule
---@param warps integer
---@return integer
local function piece_columns(key, schedule, warps)
  local columns = CHUNK_COLUMNS
  while columns > 16 and schedule.block_m // 16 * divide_up(key.head_dim, columns) < warps do
    columns = columns // 2
  end
  return columns
end

---@param columns integer
---@param slices integer
---@return integer columns in each slice
---@return integer chunks in all
local function share(columns, slices)
  local chunks = divide_up(columns, CHUNK_COLUMNS * slices)
  return slices == 1 and columns or chunks * CHUNK_COLUMNS, chunks * slices
end

---@param layout AmpereBackwardLayout
---@param key Key
---@param schedule Schedule
local function plan_registers(layout, key, schedule)
  local limit = common.registers_per_thread(layout.threads, schedule.ctas)
  local budget, tiles = Budget.new("registers per thread", limit), schedule.warp_keys // 16
  budget:take("dK and dV", tiles * (layout.key_columns + layout.value_columns) // 2)
  budget:take("scores and dP", tiles * schedule.block_m // layout.score_slices)
  budget:take("features", key.features:registers(schedule.block_m // layout.score_slices // 2))
  budget:take("other (estimate)", OTHER_REGISTERS)
  budget:enforce("lower block_m or warp_keys, or raise slices")
  layout.registers, layout.tight = budget, budget.used + SPARE_REGISTERS > limit
end

---@param layout AmpereBackwardLayout
---@param schedule Schedule
---@param chip Chip
local function plan_shared_memory(layout, schedule, chip)
  local budget = Budget.new("bytes of shared memory", common.shared_bytes_per_cta(chip, schedule.ctas))
  local key_chunk, row_ring = schedule.block_n * ROW_BYTES, schedule.stages * schedule.block_m * ROW_BYTES
  local operand_bytes = divide_up(schedule.block_m, CHUNK_COLUMNS) * key_chunk
  local at = {}
  at.k = budget:take("K", layout.head_chunks * key_chunk)
  at.v = budget:take("V", layout.value_chunks * key_chunk)
  at.q = budget:take("Q", layout.q_chunks * row_ring)
  at.d_out = budget:take("dO", layout.d_out_chunks * row_ring)
  at.gradients = budget:take("dS", operand_bytes)
  at.weights = budget:take("weights", schedule.slices > 1 and operand_bytes or 0)
  at.statistics = budget:take("statistics", schedule.stages * layout.statistics_bytes)
  layout.drawn_at = budget:take("the tile's number", 16)
  budget:enforce("lower block_m, block_n or stages")
  layout.shared, layout.at = budget, at
end

---@param key Key
---@param schedule Schedule
---@param chip Chip
---@return AmpereBackwardLayout
return function(key, schedule, chip)
  check_choices(key, schedule, chip)
  local warps = schedule.block_n // schedule.warp_keys * schedule.slices
  local layout = backward.begin(key, schedule, piece_columns(key, schedule, warps)) --[[@as AmpereBackwardLayout]]
  layout.threads, layout.deal = 32 * warps, key.features.have.orders_sums and "ordered" or "own"
  layout.key_columns, layout.q_chunks = share(key.head_dim, schedule.slices)
  layout.value_columns, layout.d_out_chunks = share(key.value_dim, schedule.slices)
  plan_registers(layout, key, schedule)
  plan_shared_memory(layout, schedule, chip)
  layout.record = backward.launch_record(layout, key, schedule, function(record)
    record:launch("entry=%s grid=per_key_tile threads=%d shared=%d",
      keys.symbol(key), layout.threads, layout.shared.used)
  end)
  return layout
end
