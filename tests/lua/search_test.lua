local planner = require("plan.planner")
local schedules = require("plan.schedule")
local search = require("plan.search")

local tests = {}

local KEY = "arch=sm_90 dtype=bf16 head_dim=64"

function tests.candidates_are_distinct_feasible_and_led_by_the_plain_one()
  for _, key in ipairs({
    KEY, KEY .. " shape=decode cache=1 paged=1", KEY .. " e4m3=1", KEY .. " dropout=1", KEY .. " pass=backward",
    "arch=sm_90 dtype=bf16 head_dim=576 value_dim=512", "arch=sm_75 dtype=fp16 head_dim=128",
    "arch=sm_86 dtype=bf16 head_dim=96 pass=backward", "arch=sm_120 dtype=fp16 head_dim=256 shape=decode",
  }) do
    local found, seen = search.candidates(key, "", {}), {}
    assert(#found >= 5 and #found <= 100, key)
    for index, candidate in ipairs(found) do
      local plan = planner.plan(key, index == 1 and "start=plain" or candidate.schedule)
      assert(schedules.format(plan.family.fields, plan.schedule) == candidate.schedule and not seen[candidate.schedule])
      assert((candidate.role == "plain") == (index == 1) and (plan.schedule.tensor_share or 0) == 0)
      seen[candidate.schedule] = true
    end
  end
end

function tests.overrides_bind_all_but_the_plain_one()
  local found = search.candidates(KEY, "family=ampere block_n=32 max=lazy", {})
  assert(found[1].schedule:find("family=ampere .*max=running row_sum=vector"))
  for index = 2, #found do
    assert(found[index].schedule:find("family=ampere .*block_n=32 .*max=lazy"))
  end
end

function tests.steps_start_from_the_row_in_force()
  local found = search.candidates(KEY, "", { { fields = "family=hopper block_size=64x112", origin = "" } })
  assert(found[2].role == "derived" and found[3].role == "current")
  assert(found[3].schedule:find("block_n=112") and found[4].schedule:find("block_n=112"))
end

function tests.a_frozen_maximum_is_not_offered_where_real_inputs_would_defeat_it()
  for _, candidate in ipairs(search.candidates(KEY .. " bias=1", "", {})) do
    assert(not candidate.schedule:find("frozen"))
  end
end

return tests
