-- A row sees only so many keys to its left.
local OWN_DIAGONAL = "position - min(params.window_left, q_length + position)"

---@param key Key
---@return Feature?
return function(key)
  local diagonal = key.has_own_lengths and OWN_DIAGONAL or "params.lower_diagonal"
  return key.window and {
    per_sequence = { { name = "lower_diagonal", value = diagonal } },
    first_key = "row + sequence.lower_diagonal",
    most_keys = key.causal and "sequence.diagonal - sequence.lower_diagonal + 1" or nil,
    schedule = { v_ahead = 0 }, -- too few rows share a key
  }
end
