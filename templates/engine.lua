-- The template language: a line that starts with @ is Lua, and ${expr} interpolates.
local engine = {}

---@param value any
---@param expression string
---@return string
local function to_text(value, expression)
  local kind = type(value)
  if kind == "string" or kind == "boolean" then
    return tostring(value)
  end
  -- 128 / 2 is a float in Lua, and would print as 64.0.
  local integer = kind == "number" and math.tointeger(value)
  if not integer then
    error(("${%s} is %s, not a string, an integer or a boolean"):format(expression, tostring(value)), 2)
  end
  return tostring(integer)
end

---@param line string
---@return string lua one line, so that an error cites the template's own line number
local function translate(line)
  local code = line:match("^%s*@(.*)")
  if code then
    return code
  end
  local parts, from = {}, 1
  for start, braces, after in line:gmatch("()%$(%b{})()") do
    local expression = braces:sub(2, -2)
    parts[#parts + 1] = ("%q"):format(line:sub(from, start - 1))
    parts[#parts + 1] = ("_text((%s), %q)"):format(expression, expression)
    from = after
  end
  if line:find("${", from, true) then
    return 'error("${ has no closing brace");'
  end
  parts[#parts + 1] = ("%q"):format(line:sub(from))
  return ("_line(%s);"):format(table.concat(parts, " .. "))
end

---@param text string
---@param name string what errors call the template
---@param scope table<string, any> the names that it may use, beside Lua's own
---@return string
function engine.render(text, name, scope)
  local code, output = {}, {}
  text = text:gsub("^\239\187\191", ""):gsub("\r\n?", "\n"):gsub("\n$", "")
  for line in (text .. "\n"):gmatch("(.-)[ \t]*\n") do
    code[#code + 1] = translate(line)
  end
  local environment = {
    _text = to_text,
    _line = function(line)
      output[#output + 1] = line:gsub("\n([^\n])", "\n" .. line:match("^ *") .. "%1")
    end,
  }
  setmetatable(environment, {
    __index = function(_, global)
      local value = scope[global]
      if value == nil then
        value = rawget(_G, global)
      end
      if value == nil then
        error(("'%s' is not declared"):format(global), 2)
      end
      return value
    end,
    __newindex = function(_, global)
      error(("'%s' is not declared; make it local"):format(global), 2)
    end,
  })
  local chunk, problem = load(table.concat(code, "\n"), "@" .. name, "t", environment)
  if not chunk then
    error(problem, 0)
  end
  chunk()
  return table.concat(output, "\n")
end

---Renders a template file. In it, include(name, more) renders another with the same scope and any more names,
---include_all(names) renders several but for those that are false, and expand(text, name) renders a text.
---@param name string
---@param scope table<string, any>
---@return string
function engine.render_file(name, scope)
  local whole = setmetatable({}, { __index = scope })
  function whole.include(other, more)
    return engine.render_file(other, more and setmetatable(more, { __index = scope }) or scope)
  end
  function whole.include_all(names)
    local parts = {}
    for _, other in ipairs(names) do
      local part = other and whole.include(other) or ""
      parts[#parts + 1] = part ~= "" and part or nil
    end
    return table.concat(parts, "\n\n")
  end
  function whole.expand(text, origin)
    return engine.render(text, origin, whole)
  end
  return engine.render(read_template(name), name, whole)
end

return engine
