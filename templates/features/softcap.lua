-- cap x tanh(score x scale / cap). The softmax takes the cap as its scale.

---@param key Key
---@return Feature?
return function(key)
  return key.softcap and {
    score = "fast_tanh(score * params.softcap_gain)",
    derivative = "fmaf(-score, score, 1.f)",
    registers = key.pass == "backward" and 0.5,
  }
end
