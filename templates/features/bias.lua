-- A number to add to each score, and its gradient.

---@param key Key
---@return Feature?
return function(key)
  return key.bias and {
    hooks = "features/bias.cu",
    adds = true,
    reads_gradients = key.bias_gradient,
    caps_lengths = true,
    schedule = { max = "lazy" }, -- it may favour keys far from the first tile visited
    most_rows = 128,
    registers = 0.5,
  }
end
