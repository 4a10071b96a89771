-- A boolean for each block of scores.

---@type Feature
return {
  mask = "Mask{params.block_mask, (u32)params.block_mask_rows, (u32)params.block_mask_keys, false}",
  caps_lengths = true,
  schedule = { deal = "dynamic", v_ahead = 0 },
  most_rows = 128, -- more would straddle the usual blocks
}
