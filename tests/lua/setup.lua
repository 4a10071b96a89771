-- Lets a plain Lua interpreter load the templates, as the C host does. Returns the tests' directory.
local tests = arg[0]:match("(.*)/[^/]+/[^/]+$")
local templates = tests .. "/../templates/"
package.path = templates .. "?.lua;" .. package.path

function _G.read_template(name)
  local file <close> = assert(io.open(name:match("^/") and name or templates .. name, "rb"))
  return file:read("a")
end

return tests
