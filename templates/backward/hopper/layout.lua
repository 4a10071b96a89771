-- Places a backward schedule of the Hopper family: each sweep's registers, shared memory and barriers.
local backward = require("backward.layout")
local Budget = require("plan.budget")
local common = require("plan.layout")
local keys = require("plan.key")

local ROW_BYTES = common.ROW_BYTES
local QUEUE_SLOTS, SENDERS = 2, 3
local OTHER_REGISTERS = 26 -- ptxas never gives these to a wgmma

-- A thread's registers, by its warpgroup's role.
local WITH_QUERIES, WITHOUT_QUERIES = { keys = 208, queries = 64, loader = 32 }, { keys = 232, loader = 40 }
local SPARE_KEY_COLUMNS = 96 -- of K, which a sweep for dV alone has registers to hold

---A kernel that takes every tile of keys through its blocks of rows.
---@class Sweep
---@field name string
---@field title string
---@field entry string
---@field d_k boolean it computes dK and dQ
---@field d_v boolean
---@field threads integer
---@field stages integer
---@field kv_stages integer
---@field held_columns integer of K, in registers
---@field registers Budget
---@field split {keys: integer, queries: integer?, loader: integer}
---@field shared Budget
---@field at table<string, integer> shared-memory offsets

---@class HopperBackwardLayout: BackwardLayout
---@field sweeps Sweep[]
---@field mapped string[] the tensors that have maps
---@field queue_slots integer
---@field senders integer
---@field visits_by_loop boolean which form of Visits::next suits ptxas

---@param sweep Sweep
---@param layout HopperBackwardLayout
---@param key Key
---@param schedule Schedule
local function plan_registers(sweep, layout, key, schedule)
  local budget = Budget.new("registers per thread that owns keys", sweep.split.keys)
  budget:take("dK", sweep.d_k and key.head_dim // 2 or 0)
  budget:take("dV", sweep.d_v and key.value_dim // 2 or 0)
  budget:take("scores, then dP", schedule.block_m // 2)
  budget:take("weights", schedule.block_m // 4)
  budget:take("other", OTHER_REGISTERS)
  budget:enforce("lower block_m, or set sweeps=2")
  local spare = budget.limit - budget.used - key.features:registers(schedule.block_m // 2)
  sweep.held_columns = sweep.d_k and 0 or math.max(math.min(4 * spare, key.head_dim, SPARE_KEY_COLUMNS), 0) // 16 * 16
  sweep.registers, layout.tight = budget, layout.tight or spare < 0
end

---@param sweep Sweep
---@param layout HopperBackwardLayout
---@param schedule Schedule
---@param chip Chip
local function plan_shared_memory(sweep, layout, schedule, chip)
  local budget = Budget.new("bytes of shared memory", chip.shared_bytes)
  local key_chunk, row_ring = schedule.block_n * ROW_BYTES, sweep.stages * schedule.block_m * ROW_BYTES
  local at = {}
  at.k = budget:take("K", sweep.kv_stages * layout.head_chunks * key_chunk)
  at.v = budget:take("V", sweep.d_k and sweep.kv_stages * layout.value_chunks * key_chunk or 0)
  at.q = budget:take("Q", layout.head_chunks * row_ring)
  at.d_out = budget:take("dO", layout.value_chunks * row_ring)
  local gradient_chunks = sweep.d_k and schedule.gradient_stages * schedule.block_m // 64 or 1
  at.gradients = budget:take("dS, and results", gradient_chunks * key_chunk)
  local piece_bytes = 64 * backward.sum_bytes(layout.piece_columns)
  at.pieces = budget:take("dQ", sweep.d_k and schedule.piece_stages * piece_bytes or 0)
  at.statistics = budget:take("statistics", sweep.stages * layout.statistics_bytes)
  at.queue = budget:take("work queue", QUEUE_SLOTS * 4 * (#layout.block_fields + #layout.part_fields))
  common.take_barriers(budget, at, {
    { "q", sweep.stages }, { "d_out", sweep.stages }, { "k", sweep.kv_stages }, { "v", sweep.kv_stages },
    { "gradient", schedule.gradient_stages }, { "piece", schedule.piece_stages }, { "queue", QUEUE_SLOTS },
    { "baton", SENDERS },
  })
  budget:enforce("lower block_m, stages or kv_stages")
  sweep.shared, sweep.at = budget, at
end

---@param sweep Sweep with its names and results
---@param layout HopperBackwardLayout
---@param key Key
---@param schedule Schedule
---@param chip Chip
local function place(sweep, layout, key, schedule, chip)
  sweep.threads = sweep.d_k and 512 or 384
  sweep.kv_stages = sweep.d_k and schedule.kv_stages or 1
  sweep.stages = sweep.d_k and schedule.stages or 2
  sweep.split = sweep.d_k and WITH_QUERIES or WITHOUT_QUERIES
  plan_registers(sweep, layout, key, schedule)
  plan_shared_memory(sweep, layout, schedule, chip)
end

---@param key Key
---@param schedule Schedule
---@param chip Chip
---@return HopperBackwardLayout
return function(key, schedule, chip)
  local layout = backward.begin(key, schedule, common.CHUNK_COLUMNS) --[[@as HopperBackwardLayout]]
  layout.overlap, layout.queue_slots, layout.senders = true, QUEUE_SLOTS, SENDERS
  layout.stores_matrices, layout.deal, layout.visits_by_loop = true, "ordered", true
  layout.first_stores, layout.finishes_early, layout.mapped = true, true, { "q", "k", "v", "d_out" }
  local entry = keys.symbol(key)
  layout.sweeps = schedule.sweeps == 1
      and { { name = "for_all", title = "The sweep for dQ, dK and dV", entry = entry, d_k = true, d_v = true } }
    or {
      { name = "for_keys", title = "The sweep for dQ and dK", entry = entry, d_k = true, d_v = false },
      { name = "for_values", title = "The sweep for dV", entry = "flasht_values", d_k = false, d_v = true },
    }
  layout.record = backward.launch_record(layout, key, schedule, function(record)
    record:map("q", schedule.block_m):map("k", schedule.block_n):map("v", schedule.block_n)
    record:map("d_out", schedule.block_m)
    for index, sweep in ipairs(layout.sweeps) do
      place(sweep, layout, key, schedule, chip)
      local columns = sweep.d_k and 3 * key.head_dim + 2 * key.value_dim or key.head_dim + key.value_dim
      record:launch("entry=%s grid=persistent_on_keys threads=%d shared=%d%s", sweep.entry, sweep.threads,
        sweep.shared.used, index == #layout.sweeps and (" columns=%d"):format(columns) or "")
    end
  end)
  layout.registers, layout.shared = layout.sweeps[1].registers, layout.sweeps[1].shared
  return layout
end
