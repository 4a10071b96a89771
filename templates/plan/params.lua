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
  strips = { bytes = 256, align = 128, c = "ft_strip_maps", cuda = "StripMaps" },
  tensor = { bytes = 32, align = 8, c = "ft_tensor_view", cuda = "Tensor" },
  address = { bytes = 8, align = 8, c = "uint64_t", cuda = "u64" },
  long = { bytes = 8, align = 8, c = "int64_t", cuda = "i64" },
  int = { bytes = 4, align = 4, c = "int32_t", cuda = "int" },
  addresses = { bytes = 128, align = 8, c = "ft_addresses", cuda = "Addresses" },
  mod = { bytes = 288, align = 8, c = "ft_mod_values", cuda = "ModValues" },
  tables = { bytes = 48, align = 8, c = "ft_table_addresses", cuda = "TableAddresses" },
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
  { "bias_gain", "float", "on a score, before ALiBi or a bias" },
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
  { "group_size", "int", "heads / kv_heads" },
  { "splits", "int", "of the keys, or the parts of a tile or of a merge" },
  { "dropout_threshold", "int", "a weight is kept if its 16 random bits are at least this" },
  { "dropout_gain", "float" },
  { "dropout_seed", "address", "the number itself" },
  { "dropout_offset", "address" },
  { "dropout_seed_address", "address", "or 0; takes the seed's place" },
  { "dropout_offset_address", "address", "or 0; adds to the offset" },
  { "partial_out", "address", "float [rows as in lse, splits, value_dim]" },
  { "partial_lse", "address", "float [rows as in lse, splits, 2]: a top score, and log2 of the sum" },
  { "bias", "tensor", "its columns are keys, as are the masks'" },
  { "mask", "tensor" },
  { "block_mask", "tensor" },
  { "block_mask_rows", "int", "that one element covers" },
  { "block_mask_keys", "int" },
  { "longest_q", "int", "the rows and keys that those three cover" },
  { "longest_kv", "int" },
  { "tile_lists", "address", "int [list_batch, list_heads, blocks, 2 + tiles]" },
  { "list_batch", "int", "1 where all share a list" },
  { "list_heads", "int" },
  { "cache_lengths", "address", "int [batch], or 0; for a cache, kv_length is the capacity" },
  { "cache_rows", "address", "int [batch], or 0" },
  { "cache_leftpad", "address", "int [batch], or 0" },
  { "page_table", "address" },
  { "page_table_stride", "long", "in ints" },
  { "page_size", "int" },
  { "cache_entries", "int", "the size of K's and V's batch axis" },
  { "piece_rows", "int", "the box of a cache's tensor maps, which never straddles a page" },
  { "k_entry_steps", "int", "K's batch stride, in steps of its map's last axis" },
  { "k_row_steps", "int" },
  { "v_entry_steps", "int" },
  { "v_row_steps", "int" },
  { "new_length", "int", "rows of new_k, which kv_offsets divides if it is set" },
  { "new_k", "tensor" },
  { "new_v", "tensor" },
  { "unrotated_q", "tensor", "q is then its rotated copy" },
  { "rotary_cos", "address" },
  { "rotary_sin", "address" },
  { "rotary_lengths", "address", "int [batch]: the first new key's position" },
  { "rotary_dim", "int", "or 0" },
  { "rotary_length", "int" },
  { "rotary_interleaved", "int" },
  { "rotary_is_float", "int" },
  { "merged_outs", "addresses" },
  { "merged_lses", "addresses" },
  { "d_out", "tensor" },
  { "d_q", "tensor" },
  { "d_k", "tensor" },
  { "d_v", "tensor" },
  { "d_bias", "tensor", "float, and added to" },
  { "d_lse", "address", "laid out as lse, or 0" },
  { "d_sinks", "address", "float [heads], or 0" },
  { "query_slots", "address", "what the backward pass keeps for each block of rows" },
  { "gradient_scale", "float", "the caller's scale" },
  { "d_out_map", "map" },
  { "q_descale", "tensor", "float; a row stands for 128, and an address of 0 for ones" },
  { "k_descale", "tensor" },
  { "v_descale", "tensor" },
  { "unquantized_q", "tensor", "q, k, v and the descales are then in the workspace" },
  { "unquantized_k", "tensor" },
  { "unquantized_v", "tensor" },
  { "transposed_v", "address", "or 0; v_map is then of this copy, which a kernel before fills" },
  { "untransposed_v_map", "map" },
  { "call", "address", "an odd number that tells this call from others, or 0 if it has no workspace" },
  { "mistakes", "address", "u32 for each kind, in host memory: 1 + the sequence that made it" },
  { "is_first_launch", "int" },
  { "key_centers", "address", "[batch, kv_heads, head_dim]: what the quantizer takes out of each key" },
  { "score_offsets", "address", "float, laid out as lse: what that takes out of a row's scores" },
  { "query_sums", "address", "dQ, in float32" },
  { "key_sums", "address", "dK and dV of the split tiles, likewise" },
  { "split_heads", "int", "the last KV heads of a dense batch, whose tiles have `splits` parts" },
  { "part_visits", "int", "a ragged sequence is split if its tiles have more" },
  { "out_residual", "address", "signed bytes, dense in the shape of out, or 0" },
  { "q_strips", "strips", "for a ragged tensor or a cache" },
  { "k_strips", "strips" },
  { "v_strips", "strips" },
  { "out_strips", "strips", "of d_out, in the backward pass" },
  { "plan", "address", "the caller's, or else the workspace" },
  { "plan_digest", "address", "of what the host knows that a plan depends on" },
  { "tracks", "int", "the most that a plan may use, or 0 for a call without one" },
  { "qv", "tensor", "a query's first columns; q then has the others" },
  { "mask_mod", "mod" },
  { "score_mod", "mod" },
  { "d_tables", "tables", "float, or 0: added to, for score_mod's tables" },
  { "origin_row", "int", "where a share lies in the whole attention" },
  { "origin_key", "int" },
  { "origin_batch", "int" },
  { "origin_head", "int" },
  { "origin_heads", "int" },
  { "running_out", "tensor", "float" },
  { "running_lse", "address" },
  { "tiles_with_bits", "int", "that each list has room for" },
  { "checks_late", "int", "flasht_check_sequences runs beside the main kernel, and not before it" },
}

-- What kernels report, numbered from 1. This list too is only appended to.
params.MISTAKES = {
  "BAD_OFFSETS", "BAD_SEQUSED", "LONGER_THAN_MASK", "BAD_CACHE_LENGTH", "CACHE_FULL", "BAD_LEFTPAD", "BAD_BATCH_INDEX",
  "BAD_PAGE", "BAD_ROTARY_POSITION", "SHARED_WORKSPACE", "STALE_PLAN",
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

---The driver copies a kernel's whole struct at each launch, so it ends at the last field that the kernel reads.
---@param body string
---@return Param[]
function params.read_by(body)
  local last = #params.fields
  while not body:find("params." .. params.fields[last].name, 1, true) do
    last = last - 1
  end
  return table.move(params.fields, 1, last, 1, {})
end

return params
