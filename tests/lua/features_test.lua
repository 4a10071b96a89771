-- Shared code asks what features do, and never which are on.
local keys = require("plan.key")

local tests = {}

-- These move data, so the code that finds and copies rows may name them.
local MOVE_DATA = { ragged = true, cache = true, qv = true }
local MOVERS = { "ragged", "cache", "paged", "latent", "qv", "e4m3", "e4m3_kv" }
local OTHER_WORDS = { "float_bias", "bias_gradient", "block_descales" }

local function code_of(path)
  return (read_template(path):gsub(path:find("%.lua$") and "%-%-[^\n]*" or "//[^\n]*", ""):gsub("@%-%-[^\n]*", ""))
end

local function shared_files()
  local paths = {}
  for _, path in ipairs(list_templates("")) do
    paths[#paths + 1] = not (path:find("^features/") or path == "plan/params.lua") and path or nil
  end
  assert(#paths > 50)
  return paths
end

function tests.no_shared_code_names_a_feature_or_its_parameters()
  local words = { table.unpack(OTHER_WORDS) }
  for _, path in ipairs(list_templates("features/")) do
    local name = path:match("([%w_]+)%.lua$")
    words[#words + 1] = not MOVE_DATA[name] and name or nil
  end
  assert(#words > 12)
  for _, path in ipairs(shared_files()) do
    local code = code_of(path)
    for _, word in ipairs(words) do
      assert(not code:find("key%." .. word .. "%f[^%w_]"), ("%s asks whether %s is on"):format(path, word))
      assert(not code:find("params%.d?_?" .. word), ("%s reads a parameter of %s"):format(path, word))
    end
    assert(not code:find("schedule%.family"), path .. " asks which family it is in")
  end
end

function tests.tiles_and_softmax_do_not_know_where_data_lies()
  for _, path in ipairs(shared_files()) do
    for _, word in ipairs((path:find("^tile/") or path:find("^softmax/")) and MOVERS or {}) do
      assert(not code_of(path):find("key%." .. word), ("%s asks whether %s is on"):format(path, word))
    end
    assert(not (path:find("^softmax/") and code_of(path):find("[Oo]utput")), path .. " touches the output")
  end
end

function tests.each_main_loop_s_step_is_plain_code_on_one_screen()
  for path, name in pairs({
    ["forward/hopper/consumer.cu"] = "step", ["forward/ampere/warp.cu"] = "step",
    ["forward/latent/consumer.cu"] = "step",
    ["backward/hopper/keys.cu"] = "visit", ["backward/ampere/warp.cu"] = "visit",
  }) do
    local step = assert(read_template(path):match("DEVICE void " .. name .. "%b() (%b{})"), path)
    assert(not step:find("[@$]") and select(2, step:gsub("\n", "")) <= 40, path)
  end
end

function tests.modifiers_act_in_their_documented_order()
  local names = {}
  for index, feature in ipairs(keys.parse("head_dim=64 e4m3=1 bias=1 alibi=1 softcap=1 causal=1").features.on) do
    names[index] = feature.name
  end
  assert(table.concat(names, " ") == "descales softcap alibi bias causal")
end

return tests
