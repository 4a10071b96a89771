-- A key says what a kernel computes. Its text is name=value pairs, with defaults left out.
local refusal = require("plan.refusal")

local keys = {}

---@class Key
---@field arch string
---@field pass "forward"|"backward"|"merge"
---@field dtype "fp16"|"bf16"
---@field head_dim integer
---@field value_dim integer
---@field causal boolean
---@field window boolean a bound on the left; one on the right is a causal mask with another diagonal
---@field chunk boolean
---@field softcap boolean
---@field alibi boolean
---@field sinks boolean
---@field ragged boolean each sequence has its own lengths
---@field cache boolean K and V are a cache, whose lengths are on the device
---@field paged boolean
---@field dropout boolean
---@field mask boolean
---@field block_mask boolean
---@field bias boolean
---@field float_bias boolean the bias is float32, and not of the key's dtype
---@field bias_gradient boolean
---@field deterministic boolean dQ is added up in a fixed order
---@field e4m3 boolean q, k and v are; `dtype` is then the output's
---@field e4m3_kv boolean k and v alone are
---@field block_descales boolean K's and V's change every 128 keys
---@field quantize boolean a kernel before makes the e4m3 q, k and v
---@field shape "decode"|"short"|"long" a preference only: every kernel is right at every length
---@field instrument "timed"|"bare"|nil counts cycles; "bare" also leaves out the steady softmax, and so is wrong

local MAX_HEAD_DIM, MAX_VALUE_DIM = 576, 512
local FEATURES = {
  "causal", "window", "chunk", "softcap", "alibi", "sinks", "ragged", "cache", "paged", "dropout", "mask", "block_mask",
  "bias", "float_bias", "bias_gradient", "deterministic", "e4m3", "e4m3_kv", "block_descales", "quantize",
}

---@param text string
---@return {name: string, value: string}[]
function keys.split(text)
  local list = {}
  for name, value in text:gmatch("([^%s=]+)=(%S*)") do
    list[#list + 1] = { name = name, value = value }
  end
  return list
end

---@param label string
---@param text string
---@param most integer
---@return integer
local function dimension(label, text, most)
  local value = math.tointeger(tonumber(text)) or 0
  if value < 8 or value > most or value % 8 ~= 0 then
    refusal.raise("%s %s is not supported: use a multiple of 8 from 8 to %d", label, text, most)
  end
  return value
end

---@param text string
---@return Key
function keys.parse(text)
  local given = {}
  for _, pair in ipairs(keys.split(text)) do
    given[pair.name] = pair.value
  end
  local key = {
    arch = given.arch,
    pass = given.pass or "forward",
    dtype = given.dtype,
    head_dim = dimension("head dimension", given.head_dim, MAX_HEAD_DIM),
    value_dim = dimension("value dimension", given.value_dim or given.head_dim, MAX_VALUE_DIM),
    shape = given.shape or "long",
    instrument = given.instrument,
  }
  for _, feature in ipairs(FEATURES) do
    key[feature] = given[feature] == "1"
  end
  if (key.e4m3 or key.e4m3_kv) and (key.head_dim % 16 ~= 0 or key.value_dim % 16 ~= 0) then
    refusal.raise("e4m3 needs head dimensions that are multiples of 16")
  end
  return key
end

---@param key Key
---@param separator string put before each
---@return string
function keys.features(key, separator)
  local text = ""
  for _, feature in ipairs(FEATURES) do
    text = key[feature] and text .. separator .. feature or text
  end
  return text
end

---@param key Key
---@return string name for the kernel's symbol; shape classes with one schedule share it, and so one cubin
function keys.symbol(key)
  local value = key.value_dim ~= key.head_dim and "_v" .. key.value_dim or ""
  return ("flasht_%s_%s_d%d%s%s"):format(key.pass, key.dtype, key.head_dim, value, keys.features(key, "_"))
end

return keys
