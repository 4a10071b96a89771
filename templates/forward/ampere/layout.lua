-- Places an Ampere schedule: registers, shared memory and the launch.
local Budget = require("plan.budget")
local common = require("plan.layout")
local records = require("plan.record")
local refusal = require("plan.refusal")

-- With fewer than these to spare, ptxas spills in the main loop on some architectures.
local OTHER_REGISTERS, SPARE_REGISTERS = 48, 28

---@class AmpereLayout: TiledLayout
---@field row_tiles integer 16-row tiles for each warp
---@field tensor_eighths integer[] for each row tile
---@field at table<string, integer> shared-memory offsets

---@param key Key
---@param schedule Schedule
---@param chip Chip
local function check_choices(key, schedule, chip)
  if key.e4m3 then
    refusal.raise("e4m3 queries need the hopper family, or family=blackwell; ampere takes e4m3 for K and V alone")
  end
  if schedule.block_m % schedule.warp_rows ~= 0 then
    refusal.raise("block_m=%d is no multiple of warp_rows=%d", schedule.block_m, schedule.warp_rows)
  end
  if schedule.split == "vertical" and schedule.warp_rows < 32 then
    refusal.raise("split=vertical needs two row tiles in a warp: set warp_rows=32")
  end
  if schedule.row_sum == "tf32" and schedule.tensor_share == 0 then
    refusal.raise("row_sum=tf32 sums the tensor share, and tensor_share is 0")
  end
  if chip.capability < 80 and (schedule.mma_k > 8 or schedule.copies == "async" or schedule.tensor_share > 0) then
    refusal.raise("%s has no TF32, cp.async or MMA of depth 16: it needs tensor_share=0 copies=plain mma_k=8", key.arch)
  end
end

---@param layout AmpereLayout
---@param schedule Schedule
local function plan_registers(layout, schedule)
  local budget = Budget.new("registers per thread", common.registers_per_thread(layout.threads, schedule.ctas))
  budget:take("scores", layout.row_tiles * schedule.block_n // 2)
  budget:take("output", layout.row_tiles * layout.output_columns // 2)
  budget:take("Q", layout.row_tiles * 4 * layout.q_register_steps)
  if schedule.copies == "plain" then
    local whole_tile = common.divide_up(layout.head_chunks * schedule.block_n * 32, layout.threads)
    budget:take("a tile on its way in", math.min(whole_tile, 64))
  end
  budget:take("other (estimate)", OTHER_REGISTERS)
  budget:enforce("lower warp_rows, block_m, block_n, ctas or q_registers")
  layout.registers, layout.tight = budget, budget.used + SPARE_REGISTERS > budget.limit
end

---@param layout AmpereLayout
---@param schedule Schedule
---@param chip Chip
local function plan_shared_memory(layout, schedule, chip)
  local budget = Budget.new("bytes of shared memory", common.shared_bytes_per_cta(chip, schedule.ctas))
  local chunk_bytes = schedule.stages * schedule.block_n * common.ROW_BYTES
  layout.at = {}
  layout.at.q = budget:take("Q, then the output", layout.head_chunks * schedule.block_m * common.ROW_BYTES)
  layout.at.staging = layout.at.q
  layout.at.k = budget:take("K", layout.head_chunks * chunk_bytes)
  layout.at.v = budget:take("V", layout.value_chunks * chunk_bytes)
  budget:enforce("lower block_m, block_n, stages or ctas")
  layout.shared = budget
end

---@param key Key
---@param schedule Schedule
---@param chip Chip
---@return AmpereLayout
return function(key, schedule, chip)
  check_choices(key, schedule, chip)
  local layout = common.begin(key, schedule) --[[@as AmpereLayout]]
  layout.deal = "own"
  layout.row_tiles = schedule.warp_rows // 16
  layout.threads = schedule.block_m // schedule.warp_rows * 32
  layout.sum_column = schedule.row_sum == "ones" and layout.value_columns or nil
  layout.output_columns = layout.value_columns + (layout.sum_column and 8 or 0)

  local share = schedule.tensor_share
  layout.tensor_eighths = schedule.split == "vertical" and { math.min(2 * share, 8), math.max(2 * share - 8, 0) }
    or { share, share }

  plan_registers(layout, schedule)
  plan_shared_memory(layout, schedule, chip)
  layout.record = records.begin_forward(key, schedule, layout, 0):finish_forward(key, schedule, layout, "per_block")
  return layout
end
