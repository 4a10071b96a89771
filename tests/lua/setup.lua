-- Lets a plain Lua interpreter load the templates, as the C host does. Returns the tests' directory.
local tests = arg[0]:match("(.*)/[^/]+/[^/]+$")
local templates = tests .. "/../templates/"
package.path = templates .. "?.lua;" .. package.path

function _G.read_template(name)
  local file <close> = assert(io.open(name:match("^/") and name or templates .. name, "rb"))
  return file:read("a")
end

local listed = {}
function _G.list_templates(folder)
  if not listed[folder] then
    listed[folder] = {}
    for path in io.popen(("cd %q && find . -type f"):format(templates)):lines() do
      listed[folder][#listed[folder] + 1] = path:sub(3, #folder + 2) == folder and path:sub(3) or nil
    end
  end
  return listed[folder]
end

return tests
