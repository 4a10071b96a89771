-- A key says what a kernel computes. Its text is name=value pairs, with defaults left out.
local Features = require("plan.features")
local schedules = require("plan.schedule")

local keys = {}

---Each word that is on, such as `causal`, is a field too. Only feature modules read those, except for the words that
---move data.
---@class Key
---@field arch string
---@field pass "forward"|"backward"|"merge"
---@field dtype "fp16"|"bf16"
---@field head_dim integer
---@field value_dim integer
---@field shape "decode"|"mixed"|"short"|"long" a preference only: every kernel is right at every length
---@field instrument "timed"|"bare"|false counts cycles; "bare" also leaves out the steady softmax, and so is wrong
---@field ragged boolean each sequence has its own lengths
---@field cache boolean K and V are a cache, whose lengths are on the device
---@field paged boolean
---@field latent boolean V is the first columns of a cache's K
---@field qv boolean Q is in two tensors
---@field share boolean the tensors are a part of a larger attention, at the origin in the parameters
---@field running boolean a merge is into a result in float32
---@field e4m3 boolean q, k and v are; `dtype` is then the output's
---@field e4m3_kv boolean k and v alone are
---@field has_own_lengths boolean each sequence's are read on the device
---@field words string[]
---@field features Features

local OFF_UNLESS_GIVEN = {
  __index = function()
    return false
  end,
}

---@param text string which the C host has checked
---@return Key
function keys.parse(text)
  local key = setmetatable({ pass = "forward", shape = "long", words = {} }, OFF_UNLESS_GIVEN)
  for _, pair in ipairs(schedules.split(text)) do
    local is_digest = #pair.value == 32
    key[pair.name] = is_digest or pair.value == "1" or math.tointeger(tonumber(pair.value)) or pair.value
    key.words[#key.words + 1] = pair.value == "1" and pair.name or nil
  end
  key.value_dim = key.value_dim or key.head_dim
  key.has_own_lengths = key.ragged or key.cache
  key.features = Features.of(key)
  return key
end

---@param key Key
---@return string name for the kernel's symbol; shape classes with one schedule share it, and so one cubin
function keys.symbol(key)
  local value = key.value_dim ~= key.head_dim and "_v" .. key.value_dim or ""
  return table.concat({ "flasht", key.pass, key.dtype, "d" .. key.head_dim .. value, table.unpack(key.words) }, "_")
end

return keys
