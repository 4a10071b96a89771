-- A row sees no key past its diagonal. A window's bound on the right is the same thing, with another diagonal.
local OWN_DIAGONAL = "position + min(params.window_right, kv_length - position)"

---@param key Key
---@return Feature?
return function(key)
  return key.causal and {
    per_sequence = { { name = "diagonal", value = key.has_own_lengths and OWN_DIAGONAL or "params.diagonal" } },
    end_key = "row + 1 + sequence.diagonal",
    first_row = "key - sequence.diagonal",
    triangular = true,
    schedule = { deal = "dynamic" },
  }
end
