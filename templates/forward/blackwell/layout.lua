-- Places a Blackwell schedule: tensor memory, registers, shared memory and launches.
local Budget = require("plan.budget")
local common = require("plan.layout")
local queue = require("forward.hopper.queue")
local records = require("plan.record")
local refusal = require("plan.refusal")

local ROW_BYTES, round_up = common.ROW_BYTES, common.round_up
local GROUP_ROWS, SUM_COLUMNS, OTHER_REGISTERS = 128, 16, 28

-- A thread's registers, by the number of softmax warpgroups.
local REGISTER_SPLIT = {
  { softmax = 248, correction = 128, producer = 128 },
  { softmax = 200, correction = 64, producer = 48 },
}

---@class BlackwellLayout: HopperLayout
---@field registers_of {softmax: integer, correction: integer, producer: integer}
---@field has_lean_loader boolean it has few registers
---@field columns {scores: integer[], weights: integer[], output: integer[]} of tensor memory, for each warpgroup
---@field weights_are_apart boolean so that a tile's scores need not wait for the P V before
---@field may_thaw boolean a tile's decay is not known until its weights are rounded
---@field corrects_steady_tiles boolean
---@field plain_columns integer of V, in a product that has no ones

---@param key Key
---@param schedule Schedule
local function check_choices(key, schedule)
  if key.e4m3 and schedule.block_n % 32 ~= 0 then
    refusal.raise("in e4m3, block_n is 32, 64, 96 or 128")
  end
  if key.e4m3 and schedule.row_sum == "vector" and schedule.max ~= "running" then
    refusal.raise("in e4m3, row_sum=vector adds unrounded weights, which needs max=running")
  end
  if schedule.row_sum == "ones" and key.value_dim % (key.e4m3 and 128 or 64) ~= 0 then
    refusal.raise("ones fit beside V only after whole chunks of 128 bytes: use row_sum=mma")
  end
end

---A warpgroup takes its scores into registers at once. So the two can share those columns that hold no weights.
---@param layout BlackwellLayout
---@param schedule Schedule
local function plan_tensor_memory(layout, schedule)
  local budget, columns = Budget.new("columns of tensor memory", 512), { scores = {}, weights = {}, output = {} }
  local scores, weights = schedule.block_n, round_up(schedule.block_n // (layout.has_e4m3 and 4 or 2), 16)
  for group = 1, layout.groups do
    columns.output[group] = budget:take("output", layout.output_columns)
    columns.weights[group] = layout.weights_are_apart and budget:take("weights", weights) or nil
  end
  local first = budget:take("scores", scores)
  columns.scores = { first, first }
  if not layout.weights_are_apart then
    columns.scores[2] = first + weights
    columns.weights = { first, budget:take("weights", (layout.groups - 1) * weights) }
  end
  budget:enforce("lower block_m or block_n")
  layout.tensor_memory, layout.columns = budget, columns
end

---@param layout BlackwellLayout
---@param key Key
---@param schedule Schedule
local function plan_registers(layout, key, schedule)
  local budget = Budget.new("registers per softmax thread", layout.registers_of.softmax)
  budget:take("scores", schedule.block_n)
  local keeps_both = layout.may_thaw or key.features.have.weight_gain
  budget:take("weights beside them", keeps_both and schedule.block_n // (key.e4m3 and 4 or 2) or 0)
  budget:take("features", key.features:registers(schedule.block_n))
  budget:take("other (estimate)", OTHER_REGISTERS)
  budget:enforce("lower block_m or block_n")
  layout.registers = budget
end

---@param layout BlackwellLayout
---@param schedule Schedule
---@param chip Chip
local function plan_shared_memory(layout, schedule, chip)
  local budget, at = Budget.new("bytes of shared memory", chip.shared_bytes), {}
  local ring_bytes = schedule.stages * schedule.block_n * ROW_BYTES
  at.q = budget:take("Q", schedule.q_stages * layout.head_chunks * schedule.block_m * ROW_BYTES)
  at.k = budget:take("K", layout.head_chunks * ring_bytes)
  at.v = budget:take("V", layout.value_chunks * ring_bytes)
  at.ones = budget:take("ones", layout.ones_bytes)
  at.staging = budget:take("output staging", GROUP_ROWS * ROW_BYTES)
  at.messages = budget:take("corrections", 16 * schedule.block_m)
  at.queue = budget:take("work queue", layout.queue_slots * layout.item_bytes)
  common.take_barriers(budget, at, {
    { "q", layout.q_rings * schedule.q_stages }, { "k", schedule.stages }, { "v", schedule.stages },
    { "score", layout.groups }, { "taken", 1 }, { "weight", layout.groups }, { "message", layout.groups },
    { "queue", layout.queue_slots }, { "wanted", 1 },
  })
  at.wanted_barrier, at.allocation = at.wanted_barriers, at.wanted_barriers + 8
  budget:enforce("lower block_m, block_n, stages or q_stages")
  layout.shared, layout.at = budget, at
end

---@param layout BlackwellLayout
---@param key Key
---@param schedule Schedule
local function plan_output(layout, key, schedule)
  local padded, has_ones = round_up(key.value_dim, 16), schedule.row_sum ~= "vector"
  local chunk_columns = ROW_BYTES // (key.e4m3 and 1 or 2)
  layout.sum_column, layout.output_columns = has_ones and padded or nil, padded + (has_ones and SUM_COLUMNS or 0)
  layout.plain_columns = padded - (schedule.row_sum == "ones" and chunk_columns or 0)
  layout.ones_bytes = has_ones and chunk_columns // 4 * ROW_BYTES or 0
  layout.may_thaw = schedule.max == "frozen" and layout.operand_format ~= "bf16"
  layout.corrects_steady_tiles = schedule.max ~= "frozen" or layout.may_thaw or key.features.have.scales_output
end

---@param key Key
---@param schedule Schedule
---@param chip Chip
---@return BlackwellLayout
return function(key, schedule, chip)
  check_choices(key, schedule)
  local layout = common.begin(key, schedule) --[[@as BlackwellLayout]]
  layout.groups, layout.weights_are_apart = schedule.block_m // GROUP_ROWS, schedule.weights == "apart"
  layout.threads = 128 * (2 + layout.groups)
  layout.registers_of, layout.has_lean_loader = REGISTER_SPLIT[layout.groups], layout.groups == 2
  layout.q_rings, layout.waits_for_q = layout.packs_heads and 1 or layout.groups, schedule.q_stages == 1
  layout.by_rows, layout.overlap, layout.deal = true, true, schedule.deal
  layout.mapped = layout.packs_heads and { "k", "v" } or { "q", "k", "v" }
  queue.plan(layout)
  plan_output(layout, key, schedule)
  plan_tensor_memory(layout, schedule)
  plan_registers(layout, key, schedule)
  plan_shared_memory(layout, schedule, chip)
  local record = records.begin_forward(key, schedule, layout, 16):map("k", schedule.block_n):map("v", schedule.block_n)
  if not layout.packs_heads then
    record:map("q", GROUP_ROWS)
  end
  layout.record = record:finish_forward(key, schedule, layout, "persistent")
  return layout
end
