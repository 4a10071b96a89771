-- Places a latent schedule: registers, shared memory and launches.
local Budget = require("plan.budget")
local common = require("plan.layout")
local queue = require("forward.hopper.queue")
local records = require("plan.record")
local refusal = require("plan.refusal")

local ROW_BYTES, OTHER_REGISTERS = common.ROW_BYTES, 30

---@class LatentLayout: HopperLayout
---@field handoff_pieces integer of 16 bytes, that each thread passes to the second warpgroup

---@param key Key
---@param schedule Schedule
local function check_choices(key, schedule)
  if not key.latent or key.e4m3 or key.value_dim % 128 ~= 0 then
    refusal.raise("family=latent needs a latent cache, 16-bit queries, and a value_dim that is a multiple of 128")
  end
  if schedule.max ~= "lazy" then
    refusal.raise("family=latent has only max=lazy: use family=hopper")
  end
end

---@param layout LatentLayout
---@param key Key
---@param schedule Schedule
local function plan_registers(layout, key, schedule)
  local budget = Budget.new("registers per consumer thread", layout.split.consumer)
  budget:take("scores", schedule.block_n // 2)
  budget:take("output", layout.output_columns // 2)
  budget:take("features", key.features:registers(schedule.block_n // 2))
  budget:take("other (estimate)", OTHER_REGISTERS)
  budget:enforce("lower block_n")
  layout.registers = budget
end

---@param layout LatentLayout
---@param schedule Schedule
---@param chip Chip
local function plan_shared_memory(layout, schedule, chip)
  local budget, at = Budget.new("bytes of shared memory", chip.shared_bytes), {}
  at.q = budget:take("Q", layout.head_chunks * schedule.block_m * ROW_BYTES)
  at.k = budget:take("K", schedule.stages * layout.head_chunks * schedule.block_n * ROW_BYTES)
  at.handoff = budget:take("weights", 128 * 16 * layout.handoff_pieces)
  at.queue = budget:take("work queue", layout.queue_slots * layout.item_bytes)
  at.q_barriers = budget:take("barriers", 8 * (2 + 2 * 4 + 3 * schedule.stages + 2 * layout.queue_slots + 1))
  at.handoff_barriers = at.q_barriers + 16
  at.k_barriers = at.handoff_barriers + 16 * 4
  at.queue_barriers = at.k_barriers + 24 * schedule.stages
  at.wanted_barrier = at.queue_barriers + 16 * layout.queue_slots
  budget:enforce("lower block_n or stages")
  layout.shared, layout.at = budget, at
end

---@param key Key
---@param schedule Schedule
---@param chip Chip
---@return LatentLayout
return function(key, schedule, chip)
  check_choices(key, schedule)
  local layout = common.begin(key, schedule, 2) --[[@as LatentLayout]]
  layout.threads, layout.split = 384, { consumer = 216, producer = 72 }
  layout.overlap, layout.deal, layout.mapped = true, schedule.deal, { "k" }
  layout.streams_keys = false -- a head's blocks share them
  layout.reformatters = key.e4m3_kv and 2 or 0
  layout.output_columns, layout.handoff_pieces = layout.value_columns, schedule.block_n // 16 + 1
  layout.products = { { first = 0, columns = layout.value_columns, reads = "values" } }
  queue.plan(layout)
  plan_registers(layout, key, schedule)
  plan_shared_memory(layout, schedule, chip)
  local record = records.begin_forward(key, schedule, layout, 16):map("k", schedule.block_n)
  layout.record = record:finish_forward(key, schedule, layout, "persistent")
  return layout
end
