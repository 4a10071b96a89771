-- The kernel parameters, from which both the C struct and the CUDA struct are printed.
-- Append only: kernels in old packs read a prefix of this struct.
local params = {}

---@class ParamType
---@field bytes integer
---@field align integer
---@field c string
---@field cuda string

---@type table<string, ParamType>
local TYPES = {
  map = { bytes = 128, align = 128, c = "ft_tensor_map", cuda = "TensorMap" },
  tensor = { bytes = 32, align = 8, c = "ft_tensor_view", cuda = "Tensor" },
  address = { bytes = 8, align = 8, c = "uint64_t", cuda = "u64" },
  long = { bytes = 8, align = 8, c = "int64_t", cuda = "i64" },
  int = { bytes = 4, align = 4, c = "int32_t", cuda = "int" },
  float = { bytes = 4, align = 4, c = "float", cuda = "float" },
}

local DECLARED = {
  { "q_map", "map" },
  { "k_map", "map" },
  { "v_map", "map" },
  { "out_map", "map" },
  { "q", "tensor" },
  { "k", "tensor" },
  { "v", "tensor" },
  { "out", "tensor" },
  { "lse", "address", "float [batch, heads, q_length], or 0" },
  { "workspace", "address" },
  { "batch", "int" },
  { "heads", "int" },
  { "kv_heads", "int" },
  { "q_length", "int" },
  { "kv_length", "int" },
  { "diagonal", "int", "a causal mask keeps key <= row + diagonal" },
  { "scale", "float", "on the scores that reach the softmax" },
  { "scale_log2", "float", "|scale| x log2(e), never 0 or infinite" },
  { "position", "int", "row + position is a row's own place among the keys" },
  { "lower_diagonal", "int", "a window keeps key >= row + lower_diagonal" },
  { "chunk", "int" },
  { "softcap_gain", "float", "on a score, before tanh" },
  { "alibi_gain", "float", "on a score, before the bias" },
  { "alibi_slopes", "address", "float [batch, heads]" },
  { "alibi_batch_stride", "long", "in floats" },
  { "sinks", "address", "float [heads]" },
  { "q_offsets", "address", "for a ragged batch, whose q_length and kv_length are totals: int [batch + 1]" },
  { "kv_offsets", "address" },
  { "q_used", "address", "int [batch], or 0" },
  { "kv_used", "address" },
  { "window_left", "int", "these three stand in for position and the diagonals there" },
  { "window_right", "int" },
  { "bottom_right", "int" },
}

---@class Param
---@field name string
---@field type ParamType
---@field offset integer
---@field comment string

---@type Param[]
params.fields = {}
params.bytes = 0
for index, row in ipairs(DECLARED) do
  local kind = TYPES[row[2]]
  local offset = (params.bytes + kind.align - 1) // kind.align * kind.align
  params.fields[index] = { name = row[1], type = kind, offset = offset, comment = row[3] and "  // " .. row[3] or "" }
  params.bytes = offset + kind.bytes
end

return params
