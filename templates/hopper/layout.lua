-- Places a Hopper schedule: registers, shared memory, barriers, products and launches.
local Budget = require("budget")
local common = require("common.layout")
local keys = require("key")
local refusal = require("refusal")

local CHUNK_COLUMNS, ROW_BYTES = common.CHUNK_COLUMNS, common.ROW_BYTES
local TICKET_SLOTS, TICKET_BYTES = 4, 48
local OTHER_REGISTERS, REGISTERS_BESIDE_A_WGMMA = 26, 30

-- A thread's registers, by the number of consumer warpgroups that share the SM's 65,536.
local REGISTER_SPLIT = {
  { consumer = 255 },
  { consumer = 240, producer = 24 },
  { consumer = 160, producer = 32 },
  { consumer = 112, producer = 32 },
}

---One wgmma of P V, for each 16 keys.
---@class Product
---@field first integer column of the output
---@field columns integer
---@field reads "values"|"values then ones"|"ones"

---@class HopperLayout: TiledLayout
---@field groups integer consumer warpgroups
---@field threads integer
---@field split {consumer: integer, producer: integer?}
---@field products Product[]
---@field interleaved boolean V's stages alternate chunk by chunk, and each has a whole chunk of ones after it
---@field ones_bytes integer
---@field at table<string, integer> shared-memory offsets
---@field ticket_slots integer
---@field ticket_bytes integer

---@param layout HopperLayout
---@param key Key
---@param schedule Schedule
local function plan_products(layout, key, schedule)
  local whole_chunks = layout.value_chunks * CHUNK_COLUMNS
  local values = { first = 0, columns = key.value_dim, reads = "values" }
  layout.products, layout.ones_bytes = { values }, 16 * ROW_BYTES
  if schedule.row_sum == "vector" then
    layout.ones_bytes = 0
  elseif schedule.row_sum == "mma" then
    layout.sum_column = key.value_dim
    layout.products[2] = { first = key.value_dim, columns = 8, reads = "ones" }
  elseif layout.interleaved then
    layout.sum_column, values.columns = whole_chunks, whole_chunks + 8
    layout.ones_bytes = schedule.stages * schedule.block_n * ROW_BYTES
  else
    -- A wgmma's chunks are evenly spaced, so only the last one can reach over to a shared block of ones.
    local last = { first = whole_chunks - CHUNK_COLUMNS, columns = CHUNK_COLUMNS + 8, reads = "values then ones" }
    layout.sum_column, values.columns = whole_chunks, last.first
    layout.products = last.first > 0 and { values, last } or { last }
  end
  layout.output_columns = layout.sum_column and layout.sum_column + 8 or key.value_dim
end

---@param layout HopperLayout
---@param schedule Schedule
local function plan_registers(layout, schedule)
  local budget = Budget.new("registers per consumer thread", layout.split.consumer)
  budget:take("scores", schedule.block_n // 2)
  budget:take("weights", schedule.block_n // 4)
  budget:take("output", layout.output_columns // 2)
  budget:take("Q", 4 * layout.q_register_steps)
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
  local barriers = 2 * (schedule.q_stages + 2 * schedule.stages + TICKET_SLOTS) + 1
  local at = {}
  at.q = budget:take("Q", schedule.q_stages * layout.head_chunks * schedule.block_m * ROW_BYTES)
  at.k = budget:take("K", layout.head_chunks * ring_bytes)
  at.v = budget:take("V", layout.value_chunks * ring_bytes)
  at.ones = budget:take("ones", layout.ones_bytes)
  at.staging = budget:take("output staging", schedule.block_m * ROW_BYTES)
  at.tickets = budget:take("tickets", TICKET_SLOTS * TICKET_BYTES)
  at.q_barriers = budget:take("barriers", 8 * barriers)
  at.k_barriers = at.q_barriers + 16 * schedule.q_stages
  at.v_barriers = at.k_barriers + 16 * schedule.stages
  at.ticket_barriers = at.v_barriers + 16 * schedule.stages
  at.wanted_barrier = at.ticket_barriers + 16 * TICKET_SLOTS
  budget:enforce("lower block_m, block_n, stages or q_stages")
  layout.shared, layout.at = budget, at
end

---@param layout HopperLayout
---@param key Key
---@param schedule Schedule
---@return string[]
local function launch_record(layout, key, schedule)
  local record = common.begin_record(key, schedule.deal == "dynamic" and 16 or 0)
  local function add(format, ...)
    record[#record + 1] = format:format(...)
  end
  local maps = { { "q", schedule.block_m }, { "k", schedule.block_n }, { "v", schedule.block_n }, { "out", 16 } }
  for _, map in ipairs(maps) do
    add("map tensor=%s columns=%d rows=%d swizzle=%d", map[1], CHUNK_COLUMNS, map[2], ROW_BYTES)
  end
  if key.ragged then
    add("%s overlap=1", common.ragged_launch(layout, schedule))
  elseif schedule.deal == "dynamic" then
    add("launch entry=flasht_prepare grid=one_if_queued block_m=%d threads=32 overlap=1", schedule.block_m)
  end
  add("launch entry=%s grid=persistent block_m=%d threads=%d shared=%d overlap=1",
    keys.symbol(key), schedule.block_m, layout.threads, layout.shared.used)
  return record
end

---@param key Key
---@param schedule Schedule
---@param chip Chip
---@param interleaved boolean
---@return HopperLayout
local function place(key, schedule, chip, interleaved)
  local layout = common.begin(key, schedule) --[[@as HopperLayout]]
  layout.groups = schedule.block_m // 64
  layout.threads = 128 * (layout.groups + 1)
  layout.split = REGISTER_SPLIT[layout.groups]
  layout.interleaved = interleaved
  layout.ticket_slots, layout.ticket_bytes = TICKET_SLOTS, TICKET_BYTES
  plan_products(layout, key, schedule)
  plan_registers(layout, schedule)
  plan_shared_memory(layout, schedule, chip)
  layout.record = launch_record(layout, key, schedule)
  return layout
end

---@param key Key
---@param schedule Schedule
---@param chip Chip
---@return HopperLayout
return function(key, schedule, chip)
  -- One wide product beats two narrow ones, where its larger block of ones fits.
  local worth_interleaving = schedule.row_sum == "ones" and common.divide_up(key.value_dim, CHUNK_COLUMNS) == 2
  return worth_interleaving and refusal.catch(place, key, schedule, chip, true) or place(key, schedule, chip, false)
end
