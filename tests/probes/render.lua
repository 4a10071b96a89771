-- Writes probes.cu with the real PTX layer, as the generator would. Fails if a primitive has no probe.
local tests = dofile(arg[0]:gsub("probes/render.lua$", "lua/setup.lua"))
local engine = require("engine")
local Ptx = require("ptx.layer")

local plan = require("plan.planner").plan("arch=sm_90 dtype=bf16 head_dim=64", "")
plan.family = { template = tests .. "/probes/probes.cu" }
local scope = { plan = plan, key = plan.key, schedule_text = "probes", params = require("plan.params") }
scope.ptx = Ptx.new(plan.chip)
local source = engine.render_file("kernel.cu", scope)

for _, file in ipairs(Ptx.FILES) do
  for name in engine.render_file(file, scope):gmatch("\nDEVICE [%w_]+ ([%w_]+)") do
    assert(source:find("DEVICE [%w_]+ " .. name .. "[(<]"), ("tests/probes/probes.cu does not use %s"):format(name))
  end
end

local output <close> = assert(io.open(arg[1], "w"))
assert(output:write(source, "\n"))
