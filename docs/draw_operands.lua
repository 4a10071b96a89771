-- Prints operands.svg from the assignments that the kernels use. `./dev generate` runs it.
package.path = "templates/?.lua"
local operands = require("softmax.operands")

local CELL, TOP = 19, 58
local HALF_COLOURS, CONSTANT_COLOUR = { [0] = "#f6c3b3", "#bcd3ee" }, "#c9e4b4"
local shapes = {}

---@param x number
---@param y number
---@param text string
---@param size integer
local function label(x, y, text, size)
  shapes[#shapes + 1] = ('<text x="%g" y="%g" font-size="%d">%s</text>'):format(x, y, size, text)
end

---@param left integer
---@param title string
---@param name "a"|"b"|"accumulator"
---@param paint fun(lane: integer, register: integer): string, string colour and text
local function matrix(left, title, name, paint)
  label(left + 4 * CELL, TOP - 10, title, 12)
  for lane = 0, 31 do
    for register = 0, name == "b" and 1 or 3 do
      local row, column = operands.position[name](lane, register)
      local x, y, colour, text = left + column * CELL, TOP + row * CELL, paint(lane, register)
      shapes[#shapes + 1] = ('<rect x="%d" y="%d" width="%d" height="%d" fill="%s" stroke="#999"/>')
        :format(x, y, CELL, CELL, colour)
      if text ~= "" then
        label(x + CELL / 2, y + 13, text, 10)
      end
    end
  end
end

---Colours a register by the row that it came from, and names it in lane 0.
---@param lane integer
---@param register integer
---@return string, string
local function score(lane, register)
  return HALF_COLOURS[register // 2], lane == 0 and "c" .. register or ""
end

---@param assignment Assignment
---@param constant string
---@return fun(lane: integer, register: integer): string, string
local function constants(assignment, constant)
  return function(lane, register)
    local set = assignment.lanes[register + 1] >> lane & 1 == 1
    return set and CONSTANT_COLOUR or "#fff", set and constant or ""
  end
end

local scaling, row_sum = operands.scaling(), operands.row_sum()
label(186, 22, "One fragment's registers", 14)
matrix(20, "as accumulators", "accumulator", score)
matrix(200, "read as A", "a", score)
label(566, 22, "Scaling by a", 14)
matrix(400, "B", "b", constants(scaling, "a"))
matrix(580, "A B", "accumulator", function(lane, register) return score(lane, scaling.source[register + 1]) end)
label(946, 22, "Row sum", 14)
matrix(780, "B", "b", constants(row_sum, "1"))
matrix(960, "A B", "accumulator", function(lane, register)
  return HALF_COLOURS[row_sum.source[register + 1]], lane == 0 and "d" .. register or ""
end)

io.write('<svg xmlns="http://www.w3.org/2000/svg" width="1132" height="380" font-family="sans-serif" ',
  'text-anchor="middle"><rect width="1132" height="380" fill="#fff"/>', table.concat(shapes), "</svg>\n")
