-- A score falls with the distance between its row and its key, by a slope for each head.
local SLOPE = "load_float(params.alibi_slopes, query.batch * params.alibi_batch_stride + query.head)"

---@param key Key
---@return Feature?
return function(key)
  return key.alibi and {
    per_head = { { name = "slope", value = SLOPE } },
    score = "fmaf(fabsf(distance), -slope, score * gain)",
    adds = true,
    schedule = not key.causal and { max = "lazy" }, -- the nearest keys are then not in the first tile visited
  }
end
