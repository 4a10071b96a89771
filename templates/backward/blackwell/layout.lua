-- Places a backward schedule of the Blackwell family: tensor memory, registers, shared memory and launches.
local backward = require("backward.layout")
local Budget = require("plan.budget")
local common = require("plan.layout")
local keys = require("plan.key")

local ROW_BYTES, round_up = common.ROW_BYTES, common.round_up
local QUEUE_SLOTS, OTHER_REGISTERS, WIDEST_ROUND = 2, 40, 128

-- A thread's registers by its warpgroup's role, for each block_m.
local REGISTER_SPLIT = {
  [64] = { keys = 168, queries = 112, loader = 64 },
  [128] = { keys = 192, queries = 88, loader = 40 },
}

---@class BlackwellBackwardLayout: BackwardLayout
---@field columns table<string, integer> of tensor memory
---@field round_columns integer of dQ, in one product
---@field registers_of {keys: integer, queries: integer, loader: integer}
---@field at table<string, integer> shared-memory offsets
---@field mapped string[] the tensors that have maps
---@field queue_slots integer

---The weights overwrite the scores, and dS overwrites dP. So does dQ, if it has no room of its own.
---@param layout BlackwellBackwardLayout
---@param key Key
---@param schedule Schedule
local function plan_tensor_memory(layout, key, schedule)
  local budget, columns = Budget.new("columns of tensor memory", 512), {}
  columns.d_v = budget:take("dV", round_up(key.value_dim, 16))
  columns.d_k = budget:take("dK", round_up(key.head_dim, 16))
  columns.scores = budget:take("scores", schedule.block_m)
  columns.d_p = budget:take("dP", schedule.block_m)
  layout.round_columns = math.min(round_up(key.head_dim, 16), WIDEST_ROUND)
  columns.d_q = budget.used + layout.round_columns <= budget.limit and budget.used or columns.d_p
  budget:take("dQ", columns.d_q + layout.round_columns - budget.used)
  budget:enforce("lower block_m")
  layout.tensor_memory, layout.columns = budget, columns
end

---@param layout BlackwellBackwardLayout
---@param key Key
---@param schedule Schedule
local function plan_registers(layout, key, schedule)
  local budget = Budget.new("registers per thread that owns keys", layout.registers_of.keys)
  budget:take("scores, then dP", schedule.block_m // 2)
  budget:take("weights and dS", schedule.block_m // 2)
  budget:take("other (estimate)", OTHER_REGISTERS)
  layout.registers, layout.tight = budget, budget.used + key.features:registers(schedule.block_m // 2) > budget.limit
end

---@param layout BlackwellBackwardLayout
---@param schedule Schedule
---@param chip Chip
local function plan_shared_memory(layout, schedule, chip)
  local budget, at = Budget.new("bytes of shared memory", chip.shared_bytes), {}
  local key_chunk, row_chunk = schedule.block_n * ROW_BYTES, schedule.block_m * ROW_BYTES
  at.k = budget:take("K", schedule.kv_stages * layout.head_chunks * key_chunk)
  at.v = budget:take("V", schedule.kv_stages * layout.value_chunks * key_chunk)
  at.q = budget:take("Q", schedule.stages * layout.head_chunks * row_chunk)
  at.d_out = budget:take("dO", schedule.d_out_stages * layout.value_chunks * row_chunk)
  at.gradients = budget:take("dS, and results", schedule.block_m // 64 * key_chunk)
  at.statistics = budget:take("statistics", schedule.stages * layout.statistics_bytes)
  at.queue = budget:take("work queue", QUEUE_SLOTS * 4 * (#layout.block_fields + #layout.part_fields))
  common.take_barriers(budget, at, {
    { "q", schedule.stages }, { "d_out", schedule.d_out_stages }, { "k", schedule.kv_stages },
    { "v", schedule.kv_stages }, { "score", 1 }, { "gradient", 1 }, { "query", 1 }, { "result", 1 },
    { "queue", QUEUE_SLOTS },
  })
  at.allocation = budget:take("tensor memory's address", 4)
  budget:enforce("lower block_m, stages, d_out_stages or kv_stages")
  layout.shared, layout.at = budget, at
end

---@param key Key
---@param schedule Schedule
---@param chip Chip
---@return BlackwellBackwardLayout
return function(key, schedule, chip)
  local layout = backward.begin(key, schedule, common.CHUNK_COLUMNS) --[[@as BlackwellBackwardLayout]]
  layout.threads, layout.registers_of, layout.queue_slots = 512, REGISTER_SPLIT[schedule.block_m], QUEUE_SLOTS
  layout.stores_matrices, layout.deal, layout.mapped = true, "ordered", { "q", "k", "v", "d_out" }
  plan_tensor_memory(layout, key, schedule)
  plan_registers(layout, key, schedule)
  plan_shared_memory(layout, schedule, chip)
  layout.record = backward.launch_record(layout, key, schedule, function(record)
    record:map("q", schedule.block_m):map("k", schedule.block_n):map("v", schedule.block_n)
    record:map("d_out", schedule.block_m)
    record:launch("entry=%s grid=persistent_on_keys threads=%d shared=%d",
      keys.symbol(key), layout.threads, layout.shared.used)
  end)
  return layout
end
