-- The only code that writes PTX. A kernel gets the primitives that it names, and no others.
local engine = require("engine")

---@class Wgmma
---@field format string
---@field columns integer
---@field a "registers"|"shared"|"transposed"
---@field b "K_MAJOR"|"N_MAJOR"
---@field fresh boolean? overwrites the accumulators, so that their old values are dead

---@class Ptx
---@field shapes Wgmma[] in order of first use
---@field turing boolean sm_75 spells some primitives differently
---@field vector_adds boolean atomics can add four floats at once
---@field converts_e4m3 boolean
---@field tensor_memory boolean
---@field seen table<string, boolean>
local Ptx = {}
Ptx.__index = Ptx

Ptx.FILES = {
  "ptx/threads.cu", "ptx/memory.cu", "ptx/numbers.cu", "ptx/async.cu", "ptx/mma.cu", "ptx/wgmma.cu", "ptx/tcgen05.cu",
}

---@param chip Chip
---@return Ptx
function Ptx.new(chip)
  local capability = chip.capability
  local ptx = { turing = capability < 80, converts_e4m3 = capability >= 89, vector_adds = capability >= 90 }
  ptx.tensor_memory, ptx.shapes, ptx.seen = chip.unproven == "blackwell", {}, {}
  return setmetatable(ptx, Ptx)
end

---@param shape Wgmma
---@return string
function Ptx.wgmma_name(shape)
  return ("wgmma%s<%s, %d, %s>"):format(shape.fresh and "_fresh" or "", shape.format:upper(), shape.columns, shape.b)
end

---Asks for one wgmma instruction.
---@param shape Wgmma
---@return string callee
function Ptx:wgmma(shape)
  local name = Ptx.wgmma_name(shape)
  if not self.seen[name .. shape.a] then
    self.seen[name .. shape.a] = true
    self.shapes[#self.shapes + 1] = shape
  end
  return name
end

---Spells out `pattern` for 0 to count - 1.
---@param pattern string
---@param count integer
---@param per_line integer
---@param line_break string
---@return string
function Ptx.operands(pattern, count, per_line, line_break)
  local parts = {}
  for index = 0, count - 1 do
    local separator = index == 0 and "" or index % per_line == 0 and "," .. line_break or ", "
    parts[#parts + 1] = separator .. pattern:format(index)
  end
  return table.concat(parts)
end

---@param body string the kernel that the layer is for
---@return string
function Ptx:render(body)
  local code, kept = body:gsub("//[^\n]*", ""), {}
  for _, file in ipairs(Ptx.FILES) do
    -- Each paragraph of these files defines one primitive, or the overloads of one.
    for paragraph in (engine.render_file(file, { ptx = self }) .. "\n\n"):gmatch("(.-)\n\n+") do
      local name = paragraph:match("\nDEVICE [%w_]+ ([%w_]+)") or paragraph:match("^DEVICE [%w_]+ ([%w_]+)")
      if not name and paragraph ~= "" or name and code:find("%f[%w_]" .. name .. "[<(]") then
        kept[#kept + 1] = paragraph
      end
    end
  end
  return table.concat(kept, "\n\n")
end

return Ptx
