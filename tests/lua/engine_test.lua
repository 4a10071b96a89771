local engine = require("engine")

local tests = {}

local function renders(text, expected, scope)
  local result = engine.render(text, "t.cu", scope or {})
  assert(result == expected, ("got %q"):format(result))
end

local function fails(text, expected)
  local ok, problem = pcall(engine.render, text, "t.cu", { t = {} })
  assert(not ok and problem:find(expected, 1, true), problem)
end

function tests.lua_lines_and_interpolation()
  renders("@for i = 1, 2 do\nint a${i} = ${n * i};\n  @end\n", "int a1 = 3;\nint a2 = 6;", { n = 3 })
  renders('asm("@p {%0}\\n" ${#({ 1, 2 })} ${false});', 'asm("@p {%0}\\n" 2 false);')
end

function tests.whole_floats_print_as_integers()
  renders("${128 / 2}", "64")
end

function tests.inserted_lines_keep_the_indentation()
  renders("  ${body}", "  a\n\n  b", { body = "a\n\nb" })
end

function tests.line_endings_and_trailing_blanks_do_not_matter()
  renders("\239\187\191@if true then\r\na\r\n@end\r\n", "a")
  renders("a \t\r  \rb", "a\n\nb")
end

function tests.errors_cite_the_template_line()
  fails("a\n${t.missing}", "t.cu:2: ${t.missing} is nil")
  fails("a\nb\n${1 / 3}", "t.cu:3:")
  fails("\n${typo}", "t.cu:2: 'typo' is not declared")
  fails("@leak = 1", "t.cu:1: 'leak' is not declared")
  fails("a\n@if then", "t.cu:2:")
  fails("a\n${open", "t.cu:2: ${ has no closing brace")
end

return tests
