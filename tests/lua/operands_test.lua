-- Multiplies the derived operands out as matrices, and compares with the plain computation.
local operands = require("softmax.operands")

local tests = {}

local function value(lane, register)
  return (lane * 4 + register) * 37 % 101 - 50
end

-- The four results of each lane, when A is the accumulators unchanged.
local function multiply(assignment, constant)
  local a, b, results = {}, {}, {}
  for lane = 0, 31 do
    for register = 0, 3 do
      local row, k = operands.position.a(lane, register)
      a[row * 8 + k] = value(lane, register)
    end
    for register = 0, 1 do
      local k, n = operands.position.b(lane, register)
      b[k * 8 + n] = (assignment.lanes[register + 1] >> lane & 1) * constant
    end
  end
  for lane = 0, 31 do
    results[lane] = { 0, 0, 0, 0 }
    for result = 1, 4 do
      local row, n = operands.position.accumulator(lane, result - 1)
      for k = 0, 7 do
        results[lane][result] = results[lane][result] + a[row * 8 + k] * b[k * 8 + n]
      end
    end
  end
  return results
end

function tests.scaling_multiplies_each_value_in_place()
  local scaling = operands.scaling()
  assert(table.concat(scaling.source, " ") == "0 2 1 3")
  assert(scaling.lanes[1] == 1 | 1 << 9 | 1 << 18 | 1 << 27 and scaling.lanes[2] == scaling.lanes[1] << 4)
  for lane, results in pairs(multiply(scaling, 3)) do
    for result, register in ipairs(scaling.source) do
      assert(results[result] == 3 * value(lane, register))
    end
  end
end

function tests.row_sum_adds_across_the_quad()
  local row_sum = operands.row_sum()
  assert(row_sum.lanes[1] == 0x0f0f0f0f and row_sum.lanes[2] == 0xf0f0f0f0)
  for lane, results in pairs(multiply(row_sum, 1)) do
    local difference = { [0] = 0, 0 }
    for result, half in ipairs(row_sum.source) do
      difference[half] = difference[half] + results[result]
    end
    for neighbour = lane // 4 * 4, lane // 4 * 4 + 3 do
      for register = 0, 3 do
        difference[register // 2] = difference[register // 2] - value(neighbour, register)
      end
    end
    assert(difference[0] == 0 and difference[1] == 0)
  end
end

return tests
