-- The merge of partial results as a kernel of its own. It is the same on every architecture, and has no choices.
local Budget = require("plan.budget")
local keys = require("plan.key")
local records = require("plan.record")

---@type Family
return {
  fields = {},
  presets = {},
  template = "merge/kernel.cu",
  candidates = function()
    return { {} }
  end,
  settle = function() end,
  layout = function(key, _, chip)
    local layout = {
      registers = Budget.new("registers per thread", 255),
      shared = Budget.new("bytes of shared memory", chip.shared_bytes),
      helper_threads = records.HELPER_THREADS,
      merged_rows = records.MERGED_ROWS,
    }
    layout.record = records.new():merge(keys.symbol(key)).lines
    return layout
  end,
}
