-- The backward pass repeats bit for bit.

---Short tiles that wait for each other need more heads between them, to start far enough apart.
---@param key Key
---@return Feature?
return function(key)
  return key.deterministic and { orders_sums = true, schedule = key.causal and { l2_mib = 32 } }
end
