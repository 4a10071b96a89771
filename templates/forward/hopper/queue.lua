-- The sizes of the work queue in queue.cu.
local common = require("plan.layout")

local queue = {}

---A slot holds a block's fields and its order, and then the failure flag.
---@param layout HopperLayout
function queue.plan(layout)
  layout.queue_slots = 4 -- even: the scheduler counts work_wanted's phases by its stage
  layout.item_bytes = 16 * math.max(common.divide_up(#layout.block_fields + 1, 4), 2) + 16
end

return queue
