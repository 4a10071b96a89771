-- A boolean for each score.

---@type Feature
return {
  mask = "Mask{params.mask, 1, 1, true}",
  fine_mask = true,
  caps_lengths = true,
  schedule = { deal = "dynamic", v_ahead = 0 },
}
