-- FlashAttention-T's operand assignment, derived from the fragment layouts of mma.m16n8k8 in TF32.
--
-- A thread's four accumulator registers serve unchanged as the A operand. A's layout differs from theirs, so the
-- instruction sees the values shuffled; a B of zeros and one constant then picks them out, or adds them up.
local operands = {}

---Where a lane's register lies in each matrix. Lanes, registers, rows and columns count from 0.
---@type table<string, fun(lane: integer, register: integer): integer, integer>
operands.position = {
  a = function(lane, register)
    return lane // 4 + 8 * (register % 2), lane % 4 + 4 * (register // 2)
  end,
  b = function(lane, register)
    return lane % 4 + 4 * register, lane // 4
  end,
  accumulator = function(lane, register)
    return lane // 4 + 8 * (register // 2), 2 * (lane % 4) + register % 2
  end,
}
local position = operands.position

---@class Assignment
---@field lanes integer[] for each of B's two registers, a bit for each lane that holds the constant
---@field source integer[] for each register of the result, what it is made of

---@param is_set fun(k: integer, n: integer): boolean
---@return integer[]
local function lane_masks(is_set)
  local masks = { 0, 0 }
  for lane = 0, 31 do
    for register = 0, 1 do
      masks[register + 1] = masks[register + 1] | (is_set(position.b(lane, register)) and 1 << lane or 0)
    end
  end
  return masks
end

---Each result is the constant times one of the lane's own values; `source` names that value's register.
---@return Assignment
function operands.scaling()
  local picked_k, source = {}, {}
  for lane = 0, 31 do
    local used = {}
    for result = 0, 3 do
      -- A result can draw only on its own row of A.
      local row, n = position.accumulator(lane, result)
      local register = 0
      while used[register] or position.a(lane, register) ~= row do
        register = register + 1
      end
      local _, k = position.a(lane, register)
      assert((picked_k[n] or k) == k and (source[result + 1] or register) == register, "the lanes disagree")
      used[register], picked_k[n], source[result + 1] = true, k, register
    end
  end
  return { source = source, lanes = lane_masks(function(k, n) return picked_k[n] == k end) }
end

---Each result is part of a row's sum over the whole quad; `source` names that row, 0 for upper and 1 for lower.
---@return Assignment
function operands.row_sum()
  local half_in_column, source = {}, {}
  for lane = 0, 31 do
    for register = 0, 3 do
      local half, _, k = position.accumulator(lane, register) // 8, position.a(lane, register)
      assert((half_in_column[k] or half) == half, "a column of A mixes the two rows")
      half_in_column[k] = half
    end
  end
  -- Every lane holds an even and an odd column of the result: let those collect the upper row and the lower.
  for result = 0, 3 do
    source[result + 1] = select(2, position.accumulator(0, result)) % 2
  end
  return { source = source, lanes = lane_masks(function(k, n) return half_in_column[k] == n % 2 end) }
end

return operands
