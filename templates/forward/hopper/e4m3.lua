-- What e4m3 queries ask of a Hopper schedule, and how they change its products.
local common = require("plan.layout")
local refusal = require("plan.refusal")

local ROW_BYTES = common.ROW_BYTES

local e4m3 = {}

---Transposed, V's columns are rows of shared memory, and a product takes one chunk of them.
---@param layout HopperLayout
---@param schedule Schedule
function e4m3.plan_products(layout, schedule)
  local columns, products = layout.value_columns, {}
  for first = 0, columns - 1, 128 do
    products[#products + 1] = { first = first, columns = math.min(columns - first, 128), reads = "values" }
  end
  layout.products, layout.ones_bytes = products, 0
  if schedule.row_sum == "mma" then
    products[#products + 1], layout.ones_bytes = { first = columns, columns = 8, reads = "ones" }, 8 * ROW_BYTES
  elseif schedule.row_sum == "ones" then
    products[#products].columns, products[#products].reads, layout.v_padding = 136, "values then ones", 8 * ROW_BYTES
  end
  layout.sum_column = schedule.row_sum ~= "vector" and columns or nil
  layout.output_columns = columns + (layout.sum_column and 8 or 0)
  layout.staging_pitch = common.divide_up(columns, 64) * ROW_BYTES -- it holds the promoted sums too
end

---Two squares of 16 keys by 16 columns, which one ldmatrix reads. Each goes to its mirror image in the chunk.
---@class Move
---@field chunk integer
---@field squares {down: integer, across: integer}[]

---A square goes together with the one whose place it takes, so that no move depends on another.
---@param value_dim integer
---@param block_n integer
---@return Move[]
function e4m3.plan_moves(value_dim, block_n)
  local moves, unpaired = {}, {}
  local function is_used(chunk, down, across)
    return 16 * down < block_n and 128 * chunk + 16 * across < value_dim
  end
  local function add(chunk, down, across)
    local square, partner = { down = down, across = across }, unpaired[chunk]
    if down ~= across and is_used(chunk, across, down) then
      partner = down < across and { down = across, across = down }
    else
      unpaired[chunk] = not partner and square
    end
    if partner then
      moves[#moves + 1] = { chunk = chunk, squares = { square, partner } }
    end
  end
  -- Chunks go innermost, since they share their addresses' swizzle.
  for place = 0, 63 do
    for chunk = 0, (value_dim - 1) // 128 do
      if is_used(chunk, place // 8, place % 8) then
        add(chunk, place // 8, place % 8)
      end
    end
  end
  return moves
end

---@param key Key
---@param block_n integer
---@param packed boolean
---@return boolean
function e4m3.can_transpose_ahead(key, block_n, packed)
  return key.e4m3 and block_n == 128 and not (key.ragged or key.cache or packed)
end

---Wide heads wait for shared memory, and transposing in it is a fifth of their traffic.
---@param key Key
---@param block_n integer
---@param overrides Schedule
---@return integer
function e4m3.usual_v_ahead(key, block_n, overrides)
  local packed = key.shape == "decode" or key.shape == "mixed" or overrides.decode == "on"
  return e4m3.can_transpose_ahead(key, block_n, packed) and key.value_dim > 128 and 2048 or 0
end

---@param key Key
---@param schedule Schedule
function e4m3.check(key, schedule)
  if schedule.block_n > 128 or schedule.block_n % 32 ~= 0 then
    refusal.raise("in e4m3, block_n is 32, 64, 96 or 128")
  end
  if schedule.row_sum == "ones" and key.value_dim % 128 ~= 0 then
    refusal.raise("in e4m3, ones fit beside V only after 128 or 256 columns: use row_sum=mma")
  end
  if schedule.row_sum == "vector" and schedule.max ~= "running" then
    refusal.raise("in e4m3, row_sum=vector adds unrounded weights, which needs max=running")
  end
end

return e4m3
