-- Places a Hopper schedule: registers, shared memory, barriers, products and launches.
local Budget = require("plan.budget")
local common = require("plan.layout")
local e4m3 = require("forward.hopper.e4m3")
local queue = require("forward.hopper.queue")
local records = require("plan.record")
local refusal = require("plan.refusal")

local CHUNK_COLUMNS, ROW_BYTES = common.CHUNK_COLUMNS, common.ROW_BYTES
local OTHER_REGISTERS, REGISTERS_BESIDE_A_WGMMA = 26, 30

-- A thread's registers, by the number of consumer warpgroups that share the SM's 65,536.
local REGISTER_SPLIT = {
  { consumer = 255 },
  { consumer = 240, producer = 24 },
  { consumer = 160, producer = 32 },
  { consumer = 112, producer = 32 },
}

-- For two warpgroups, where the producers work out places in a cache.
local BUSY_PRODUCERS = { consumer = 232, producer = 40 }

-- For one warpgroup, and another that reformats.
local WITH_REFORMATTERS = { consumer = 240, producer = 128 }

---One wgmma of P V, for each 16 keys (32 in e4m3).
---@class Product
---@field first integer column of the output
---@field columns integer
---@field reads "values"|"values then ones"|"ones"

---@class HopperLayout: TiledLayout
---@field groups integer consumer warpgroups
---@field waits_for_q boolean Q's one buffer is busy to a block's end
---@field q_rings integer how many parts of Q are loaded and released apart
---@field split {consumer: integer, producer: integer?}
---@field products Product[]
---@field interleaved boolean V's stages alternate chunk by chunk, and each has a whole chunk of ones after it
---@field ones_bytes integer
---@field v_padding integer bytes of ones after each tile of V
---@field reformat {k: string, v: string}
---@field first_reformatter integer?
---@field moves Move[]? how an e4m3 V is transposed
---@field at table<string, integer> shared-memory offsets
---@field mapped string[] the tensors that have maps
---@field queue_slots integer
---@field item_bytes integer

---@param layout HopperLayout
---@param schedule Schedule
local function plan_products(layout, schedule)
  local whole_chunks = layout.value_chunks * CHUNK_COLUMNS
  local values = { first = 0, columns = layout.value_columns, reads = "values" }
  layout.products, layout.ones_bytes = { values }, 16 * ROW_BYTES
  if schedule.row_sum == "vector" then
    layout.ones_bytes = 0
  elseif schedule.row_sum == "mma" then
    layout.sum_column = layout.value_columns
    layout.products[2] = { first = layout.value_columns, columns = 8, reads = "ones" }
  elseif layout.interleaved then
    layout.sum_column, values.columns = whole_chunks, whole_chunks + 8
    layout.ones_bytes = schedule.stages * schedule.block_n * ROW_BYTES
  else
    -- A wgmma's chunks are evenly spaced, so only the last one can reach over to a shared block of ones.
    local last = { first = whole_chunks - CHUNK_COLUMNS, columns = CHUNK_COLUMNS + 8, reads = "values then ones" }
    layout.sum_column, values.columns = whole_chunks, last.first
    layout.products = last.first > 0 and { values, last } or { last }
  end
  layout.output_columns = layout.sum_column and layout.sum_column + 8 or layout.value_columns
end

---Whether the scheduler and the loader share a warp, to leave a third for reformatting. That delays them both, and
---makes the widest heads spill when blocks come from a counter.
---@param layout HopperLayout
---@param key Key
---@param schedule Schedule
---@return boolean
local function producers_share_a_warp(layout, key, schedule)
  if layout.packs_heads then
    return false -- the scheduler's whole warp gathers Q
  elseif not key.e4m3 then
    return true
  end
  return key.value_dim > 64 and (key.value_dim <= 192 or schedule.deal == "static" and schedule.v_ahead == 0)
end

---Spare warps of the producers reformat e4m3 tiles, or a warpgroup of their own where there is room.
---@param layout HopperLayout
---@param key Key
---@param schedule Schedule
local function plan_warps(layout, key, schedule)
  local own_group = layout.has_e4m3 and layout.groups == 1
  local busy = key.cache or layout.has_e4m3 and layout.value_columns <= 192
  layout.threads = 128 * (layout.groups + (own_group and 2 or 1))
  layout.split = own_group and WITH_REFORMATTERS
    or layout.groups == 2 and busy and BUSY_PRODUCERS
    or REGISTER_SPLIT[layout.groups]
  local first_spare = key.paged and 3 or producers_share_a_warp(layout, key, schedule) and 1 or 2
  layout.first_reformatter = layout.has_e4m3 and (own_group and 8 or first_spare) or nil
  layout.reformatters = layout.has_e4m3 and 4 - layout.first_reformatter % 4 or 0
  local widen = key.e4m3_kv and "WIDEN" or "AS_IS"
  layout.reformat = { k = widen, v = key.e4m3 and "TRANSPOSE" or widen }
end

---@param layout HopperLayout
---@param key Key
---@param schedule Schedule
local function plan_registers(layout, key, schedule)
  local budget = Budget.new("registers per consumer thread", layout.split.consumer)
  budget:take("scores", schedule.block_n // 2)
  budget:take("weights", schedule.block_n // (key.e4m3 and 8 or 4))
  budget:take("output", layout.output_columns // 2)
  budget:take("Q", 4 * layout.q_register_steps)
  budget:take("features", key.features:registers(schedule.block_n // 2))
  budget:take("other (estimate)", OTHER_REGISTERS)
  budget:enforce("lower block_m, block_n or q_registers")
  layout.registers = budget

  -- ptxas fits each single instruction into the registers that a thread has at launch, before they are shared out.
  local widest, at_launch = schedule.block_n, 65536 // layout.threads // 8 * 8
  for _, product in ipairs(layout.products) do
    widest = math.max(widest, product.columns)
  end
  if widest // 2 + REGISTERS_BESIDE_A_WGMMA > at_launch then
    refusal.raise("a wgmma of %d columns does not fit the %d registers that %d threads start with; lower block_m",
      widest, at_launch, layout.threads)
  end
end

---@param layout HopperLayout
---@param schedule Schedule
---@param chip Chip
local function plan_shared_memory(layout, schedule, chip)
  local budget = Budget.new("bytes of shared memory", chip.shared_bytes)
  local ring_bytes = schedule.stages * schedule.block_n * ROW_BYTES
  local v_rows = layout.reformat.v == "TRANSPOSE" and 128 or schedule.block_n
  local per_stage = layout.has_e4m3 and 3 or 2
  local barriers = 2 * (layout.q_rings * schedule.q_stages + layout.queue_slots) + 2 * per_stage * schedule.stages + 1
  local at = {}
  at.q = budget:take("Q", schedule.q_stages * layout.head_chunks * schedule.block_m * ROW_BYTES)
  at.k = budget:take("K", layout.head_chunks * ring_bytes)
  at.v = budget:take("V", schedule.stages * (layout.value_chunks * v_rows * ROW_BYTES + layout.v_padding))
  at.ones = budget:take("ones", layout.ones_bytes)
  at.staging = budget:take("output staging", schedule.block_m * layout.staging_pitch)
  at.queue = budget:take("work queue", layout.queue_slots * layout.item_bytes)
  at.q_barriers = budget:take("barriers", 8 * barriers)
  at.k_barriers = at.q_barriers + 16 * layout.q_rings * schedule.q_stages
  at.v_barriers = at.k_barriers + 8 * per_stage * schedule.stages
  at.queue_barriers = at.v_barriers + 8 * per_stage * schedule.stages
  at.wanted_barrier = at.queue_barriers + 16 * layout.queue_slots
  budget:enforce("lower block_m, block_n, stages or q_stages")
  layout.shared, layout.at = budget, at
end

---A wide output waits less for its stores with a second piece of staging, if there is room left.
---@param layout HopperLayout
---@param schedule Schedule
---@param chip Chip
local function widen_staging(layout, schedule, chip)
  local fits = layout.shared.used + schedule.block_m * ROW_BYTES <= layout.shared.limit
  if fits and layout.value_columns > 128 and layout.staging_pitch == ROW_BYTES and not layout.packs_heads then
    layout.staging_pitch = 2 * ROW_BYTES
    plan_shared_memory(layout, schedule, chip)
  end
end

---@param layout HopperLayout
---@param key Key
---@param schedule Schedule
---@return string[]
local function launch_record(layout, key, schedule)
  local record = records.begin_forward(key, schedule, layout, schedule.deal == "dynamic" and 16 or 0)
  record:map("k", schedule.block_n):map("v", schedule.block_n)
  if not layout.packs_heads then
    record:map("q", schedule.block_m // layout.q_rings):map("out", 16)
  end
  return record:finish_forward(key, schedule, layout, "persistent")
end

---@param key Key
---@param schedule Schedule
---@param chip Chip
---@param interleaved boolean
---@return HopperLayout
local function place(key, schedule, chip, interleaved)
  local has_spare_registers = not key.ragged and not key.e4m3 and key.value_dim <= 192
  local layout = common.begin(key, schedule, nil, schedule.block_m > 64 and has_spare_registers) --[[@as HopperLayout]]
  layout.groups = schedule.block_m // 64
  layout.waits_for_q = schedule.q_stages == 1 and layout.q_register_steps < layout.q_steps
  -- Each warpgroup's rows can then load as soon as it is done. That slows e4m3.
  layout.q_rings = layout.waits_for_q and layout.groups == 2 and not (layout.packs_heads or layout.has_e4m3) and 2 or 1
  plan_warps(layout, key, schedule)
  layout.interleaved, layout.v_padding = interleaved, 0
  layout.overlap, layout.stores_matrices, layout.deal = true, true, schedule.deal
  layout.mapped = layout.packs_heads and { "k", "v" } or { "q", "k", "v", "out" }
  queue.plan(layout)
  local plan_output = key.e4m3 and e4m3.plan_products or plan_products
  plan_output(layout, schedule)
  layout.moves = key.e4m3 and e4m3.plan_moves(key.value_dim, schedule.block_n) or nil
  plan_registers(layout, key, schedule)
  plan_shared_memory(layout, schedule, chip)
  widen_staging(layout, schedule, chip)
  layout.record = launch_record(layout, key, schedule)
  return layout
end

---@param key Key
---@param schedule Schedule
---@param chip Chip
---@return HopperLayout
return function(key, schedule, chip)
  if schedule.v_ahead > 0 and not e4m3.can_transpose_ahead(key, schedule.block_n, schedule.decode == "on") then
    refusal.raise("v_ahead needs e4m3 queries, block_n=128, decode=off, and a dense batch with no cache")
  end
  if key.e4m3 then
    e4m3.check(key, schedule)
    return place(key, schedule, chip, false)
  end
  -- One wide product beats two narrow ones, where its larger block of ones fits.
  local chunks = common.divide_up(common.value_columns(key), CHUNK_COLUMNS)
  local worth_interleaving = schedule.row_sum == "ones" and chunks == 2
  return worth_interleaving and refusal.catch(place, key, schedule, chip, true) or place(key, schedule, chip, false)
end
