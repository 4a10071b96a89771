local planner = require("plan.planner")
local refusal = require("plan.refusal")
local schedules = require("plan.schedule")

local tests = {}

local function key(head_dim, rest)
  return ("arch=sm_90 dtype=bf16 head_dim=%d %s"):format(head_dim, rest or "")
end

local function refuses(key_text, overrides, expected)
  local plan, reason = refusal.catch(planner.plan, key_text, overrides)
  assert(not plan and reason:find(expected, 1, true), reason or "accepted")
end

function tests.every_pair_of_dimensions_has_a_plan_within_budget()
  for head_dim = 8, 256, 8 do
    for value_dim = 8, 256, 8 do
      for _, shape in ipairs({ "long", "decode" }) do
        local plan = planner.plan(key(head_dim, ("value_dim=%d shape=%s"):format(value_dim, shape)), "")
        local layout = plan.layout
        assert(layout.shared.used <= 227 * 1024 and layout.registers.used <= layout.registers.limit)
        assert(plan.schedule.stages >= 2 and plan.schedule.block_n >= (shape == "decode" and 32 or 64))
        for _, tile in ipairs({ "q", "k", "v", "ones", "staging" }) do
          assert(layout.at[tile] % 1024 == 0, tile .. " breaks the swizzle's alignment")
        end
        local covered = 0
        for _, product in ipairs(layout.products) do
          assert(product.first == covered and product.columns <= 256 and product.columns % 8 == 0)
          covered = covered + product.columns
        end
        assert(covered == layout.output_columns)
      end
    end
  end
end

function tests.invariant_kernels_have_one_tile_width_whatever_the_batch()
  for _, arch in ipairs({ "sm_75", "sm_80", "sm_86", "sm_90" }) do
    for _, dims in ipairs({ "64", "128", "192 value_dim=128", "256", "512", "576 value_dim=512" }) do
      for _, features in ipairs({ "", "bias=1", "e4m3_kv=1 softcap=1" }) do
        local widths = {}
        for _, batch in ipairs({ "", "shape=decode", "ragged=1 cache=1 paged=1 shape=mixed" }) do
          local text = ("arch=%s dtype=fp16 head_dim=%s invariant=1 %s %s"):format(arch, dims, features, batch)
          for _, overrides in ipairs({ "", "start=plain" }) do
            local schedule = planner.plan(text, overrides).schedule
            assert(schedule.max == "running" and schedule.row_sum ~= "vector", text)
            widths[#widths + 1] = schedule.block_n
          end
        end
        assert(math.min(table.unpack(widths)) == math.max(table.unpack(widths)))
      end
    end
  end
end

function tests.overrides_win_and_the_rest_adapts()
  local schedule = planner.plan(key(256), "block_size=64x128 max=lazy").schedule
  assert(schedule.block_m == 64 and schedule.block_n == 128 and schedule.max == "lazy" and schedule.stages == 1)
end

function tests.a_printed_schedule_gives_the_same_plan()
  for head_dim = 8, 256, 8 do
    local plan = planner.plan(key(head_dim, "causal=1"), "")
    local text = schedules.format(plan.family.fields, plan.schedule)
    assert(schedules.format(plan.family.fields, planner.plan(key(head_dim, "shape=decode"), text).schedule) == text)
  end
end

function tests.a_tuned_row_serves_its_family_and_yields_to_overrides()
  local rows = {
    { fields = "family=ampere block_n=48", origin = "a" },
    { fields = "family=hopper block_size=192x128 stages=3", origin = "b" },
    { fields = "family=hopper block_n=32", origin = "c" },
  }
  local function outcome(overrides)
    local plan = planner.plan(key(64), overrides, rows)
    return ("%s %d %s"):format(plan.origin, plan.schedule.block_n, plan.schedule.max)
  end
  assert(outcome("") == "b 128 frozen" and outcome("family=ampere") == "a 48 frozen")
  assert(outcome("max=lazy") == "b 128 lazy" and outcome("block_m=128") == "nil 64 frozen")
  assert(outcome("stages=8") == "nil 64 frozen")
  assert(outcome("start=derived") == "nil 64 frozen" and outcome("start=plain") == "nil 64 running")
end

function tests.a_feature_keeps_the_row_of_a_plainer_key()
  local function row(words, fields, origin)
    return { key = key(64, words), fields = "family=hopper " .. fields, origin = origin }
  end
  local plain, ragged = row("", "block_size=192x96 max=frozen deal=static", "a"), row("ragged=1", "block_n=80", "b")
  local function outcome(words, ...)
    local plan = planner.plan(key(64, words), "", { plainer = { ... } })
    return ("%s %d %s %s"):format(plan.origin and plan.origin:sub(1, 1), plan.schedule.block_n, plan.schedule.max,
      plan.schedule.deal)
  end
  assert(outcome("sinks=1", plain) == "a 96 frozen static" and outcome("window=1", plain) == "a 96 frozen static")
  assert(outcome("alibi=1 ragged=1", plain) == "a 96 lazy dynamic")
  assert(outcome("sinks=1 ragged=1", plain, ragged):find("^b 80"), "the nearest key's row serves")
  assert(outcome("dropout=1", plain):find("^nil"), "its blocks are too large for dropout")
  local inexact = { key = key(64), fields = "family=ampere softmax=paper", origin = "c" }
  assert(not planner.plan(key(64, "sinks=1"), "family=ampere", { plainer = { inexact } }).origin)
end

function tests.tensor_row_sum_takes_the_form_that_suits()
  assert(planner.plan(key(128), "row_sum=tensor").schedule.row_sum == "ones")
  assert(planner.plan(key(72), "row_sum=tensor").schedule.row_sum == "mma")
end

function tests.every_chip_has_a_plan_that_fits_it()
  local limits_kib = { [75] = 64, [80] = 163, [86] = 99, [87] = 163, [89] = 99, [90] = 227, [100] = 227, [103] = 227,
    [110] = 227, [120] = 99, [121] = 99 }
  for arch, kib in pairs(limits_kib) do
    for head_dim = 8, 256, 8 do
      for _, rest in ipairs({ "", "shape=decode", "value_dim=256", "cache=1 paged=1 mask=1 bias=1 dropout=1" }) do
        local text = ("arch=sm_%d dtype=fp16 head_dim=%d %s"):format(arch, head_dim, rest)
        local plan = planner.plan(text, arch == 90 and "family=ampere" or "")
        assert(plan.schedule.family == "ampere" and plan.layout.shared.used <= kib * 1024)
        assert(plan.schedule.tensor_share == 0, "TF32 misses the accuracy rule, so it is never a default")
      end
    end
  end
end

function tests.wide_heads_have_a_plan_on_every_chip()
  for _, arch in ipairs(require("plan.chips").names) do
    for head_dim = 264, 576, 24 do
      for _, shape in ipairs({ "long", "decode" }) do
        local value_dim = math.min(head_dim, 512)
        local text = ("arch=%s dtype=fp16 head_dim=%d value_dim=%d shape=%s"):format(arch, head_dim, value_dim, shape)
        local layout = planner.plan(text, "").layout
        assert(layout.slices == 2 and layout.value_columns <= 256 and 2 * layout.value_columns >= value_dim)
      end
    end
  end
end

function tests.the_backward_pass_has_a_plan_for_every_pair_of_dimensions()
  for _, arch in ipairs({ 75, 80, 86, 90 }) do
    for head_dim = 8, 256, 8 do
      for _, value_dim in ipairs({ 8, head_dim, 256 }) do
        local text = ("arch=sm_%d dtype=fp16 head_dim=%d value_dim=%d pass=backward"):format(arch, head_dim, value_dim)
        local layout = planner.plan(text .. " softcap=1 dropout=1", "").layout
        assert(layout.sweeps or layout.slices * layout.key_columns >= head_dim)
        assert(layout.sweeps or layout.slices * layout.value_columns >= value_dim)
        assert(layout.pieces_across * layout.piece_columns >= head_dim)
      end
    end
  end
  refuses(key(64, "pass=backward"), "max=lazy", "the fields are family, block_m, block_n, sweeps, stages")
end

function tests.e4m3_has_a_plan_for_every_pair_of_dimensions()
  for head_dim = 16, 256, 16 do
    for value_dim = 16, 256, 16 do
      for _, rest in ipairs({ "e4m3=1", "e4m3=1 cache=1 paged=1 block_descales=1", "e4m3_kv=1 shape=decode" }) do
        local plan = planner.plan(key(head_dim, ("value_dim=%d %s"):format(value_dim, rest)), "")
        assert(plan.schedule.stages >= 2 and plan.layout.at.staging % 1024 == 0)
      end
    end
  end
  refuses(key(64, "e4m3=1"), "family=ampere", "need the hopper family")
  refuses(key(64, "e4m3=1"), "block_n=48", "32, 64, 96 or 128")
  refuses(key(64, "e4m3=1"), "row_sum=vector", "needs max=running")
  refuses(key(64, "e4m3=1 block_descales=1"), "block_n=96", "straddle")
  refuses(key(256, "e4m3=1 ragged=1"), "v_ahead=1", "a dense batch")
end

function tests.presets_stand_for_fields_and_yield_to_them()
  local function softmax(overrides)
    local schedule = planner.plan(key(128), overrides).schedule
    return ("%s %s %s"):format(schedule.max, schedule.row_sum, schedule.tensor_share)
  end
  assert(softmax("softmax=paper") == "running mma nil" and softmax("softmax=vector") == "running vector nil")
  assert(softmax("family=ampere softmax=paper") == "surrogate tf32 2")
  assert(softmax("family=ampere softmax=paper tensor_share=4") == "surrogate tf32 4")
  assert(softmax("family=ampere softmax=vector") == "running vector 0")
  assert(softmax("family=ampere softmax=default") == "frozen ones 0")
end

function tests.a_vertical_split_fills_one_row_tile_first()
  local function eighths(overrides)
    return table.concat(planner.plan(key(64), "family=ampere " .. overrides).layout.tensor_eighths, " ")
  end
  assert(eighths("tensor_share=4") == "4 4" and eighths("tensor_share=4 split=vertical") == "8 0")
  assert(eighths("tensor_share=6 split=vertical") == "8 4")
end

function tests.refusals_give_the_reason()
  refuses(key(64, "dropout=1"), "row_sum=ones", "after dropout")
  refuses(key(64, "dropout=1"), "decode=on", "use decode=off")
  refuses("arch=sm_70 dtype=fp16 head_dim=64", "", "no kernels for sm_70")
  refuses(key(256), "block_size=256x128", "registers per consumer thread")
  refuses(key(256), "block_size=128x64 stages=4", "bytes of shared memory")
  refuses(key(200), "block_size=192x32", "a wgmma of 200 columns")
  refuses(key(64), "max=surrogate", "one of running, lazy, frozen")
  refuses(key(64), "family=ampere row_sum=tf32", "tensor_share is 0")
  refuses(key(64), "family=ampere split=vertical warp_rows=16", "two row tiles")
  refuses(key(64), "family=ampere block_m=48 warp_rows=32", "no multiple")
  refuses("arch=sm_75 dtype=fp16 head_dim=64", "softmax=paper", "sm_75 has no TF32")
  refuses(key(64), "q_registers=128", "more than Q's 64 columns")
  refuses(key(64), "block_n=100", "multiple of 16 from 16 to 256")
  refuses(key(64), "max=fastest", "one of running, lazy, frozen")
  refuses(key(64), "colour=red", "the fields are family, block_m")
  refuses(key(64), "block_size=128", "ROWSxKEYS")
  refuses(key(64), "block_m=64 block_size=128x64", "both 64 and 128")
end

return tests
