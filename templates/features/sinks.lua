-- One more logit for each head, which has no value.

---The backward pass meets them only in its small kernels, so its key does not say whether there are any.
---@param key Key
---@return Feature?
return function(key)
  return (key.sinks or key.pass == "backward") and { hooks = "features/sinks.cu", changes_results = true }
end
