-- Turns a user's Lua function into a mod's text, by calling it on stand-ins. cli/lua_mod.c runs it.
local statements, names, unused = {}, {}, {}
local Value = {}

---@param name string
---@return table
local function value_named(name)
  local value = setmetatable({}, Value)
  names[value] = name
  return value
end

---@param operand any
---@return string
local function spell(operand)
  if type(operand) == "boolean" then
    error("a Lua boolean is no value of a mod: use eq(a, b) for ==, and always or never for a constant", 4)
  end
  if type(operand) == "number" and operand == operand then
    return "(" .. operand .. ")"
  end
  local name = names[operand] or error("a mod cannot use a " .. type(operand) .. " here", 4)
  unused[operand] = nil
  return name
end

---@param before string
---@param between string
---@param after string
---@return fun(...: any): table
local function operation(before, between, after)
  return function(...)
    local operands = table.pack(...)
    for place = 1, operands.n do
      operands[place] = spell(operands[place])
    end
    local name = "x" .. #statements
    statements[#statements + 1] = name .. " = " .. before .. table.concat(operands, between) .. after .. ";"
    local result = value_named(name)
    unused[result] = true
    return result
  end
end

for event, symbol in pairs({ add = "+", sub = "-", mul = "*", div = "/", idiv = "//", mod = "%", pow = "**", band = "&",
  bor = "|", bxor = "~", shl = "<<", shr = ">>" }) do
  Value["__" .. event] = operation("", symbol == "~" and "^" or symbol, "")
end
for event, symbol in pairs({ unm = "-", bnot = "~" }) do
  Value["__" .. event] = function(operand)
    return operation(symbol, "", "")(operand)
  end
end
for _, event in ipairs({ "__lt", "__le", "__eq" }) do
  Value[event] = function()
    error("Lua's comparisons give only one boolean: use lt, le, gt, ge, eq or ne, as in le(kv_idx, q_idx)", 2)
  end
end

---@param globals table
local function offer(globals)
  for name in pairs({ where = 1, min = 1, max = 1, pow = 1, abs = 1, floor = 1, ceil = 1, round = 1, exp = 1, exp2 = 1,
    log = 1, log2 = 1, log1p = 1, sqrt = 1, tanh = 1, sigmoid = 1, sin = 1, cos = 1, bool = 1, int = 1, long = 1,
    float = 1 }) do
    globals[name] = operation(name .. "(", ",", ")")
  end
  for name, symbol in pairs({ lt = "<", le = "<=", gt = ">", ge = ">=", eq = "==", ne = "!=" }) do
    globals[name] = operation("", symbol, "")
  end
  for _, name in ipairs({ "position", "q_length", "kv_length", "inf" }) do
    globals[name] = value_named(name)
  end
  for number = 0, 23 do
    globals["i" .. number], globals["f" .. number] = value_named("i" .. number), value_named("f" .. number)
  end
  for _, element in ipairs({ "bool", "int32", "int64", "float16", "bfloat16", "float32" }) do
    globals[element .. "_table"] = function(number)
      local name = "t" .. (math.tointeger(number) or error("a table needs its number, from 0", 2))
      statements[#statements + 1] = element .. " " .. name .. ";"
      return operation(name .. "[", ",", "]")
    end
  end
  globals.always, globals.never = value_named("true"), value_named("false")
  globals.math, globals.ipairs, globals.pairs, globals.error = math, ipairs, pairs, error
end

---@param globals table the file's
---@param file function
---@param has_score boolean
---@return string
return function(globals, file, has_score)
  offer(globals)
  local mod = file()
  if type(mod) ~= "function" then
    error("the file must return a function, as in: return function(b, h, q_idx, kv_idx) ... end", 0)
  end
  local arguments = {}
  for place, name in ipairs({ "score", "b", "h", "q_idx", "kv_idx" }) do
    arguments[place] = value_named(name)
  end
  local result = spell((mod(table.unpack(arguments, has_score and 1 or 2))))
  if next(unused) then
    error("the function drops a value, as Lua's and, or, not and if do: use &, |, ~ and where", 0)
  end
  return table.concat(statements) .. result
end
