-- A query's first VALUE_DIM columns lie in a tensor of their own. pipeline/gather.cu joins the two parts.

---@type Feature
return {
  pins = function()
    return { decode = "on" }
  end,
}
