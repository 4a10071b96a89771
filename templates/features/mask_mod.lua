-- A user's mask, which is a function of a score's place.

---@type Feature
return {
  helpers = '${include_all({ "mods/operations.cu", "mods/bounds.cu" })}',
  mask = "MaskMod{}",
  mask_type = "features/mask_mod.cu",
  fine_mask = true,
  computes_mask = true,
  triangular = true, -- as most are, and the others lose nothing by that order
  caps_lengths = true,
  schedule = { deal = "dynamic", v_ahead = 0 },
  most_rows = 128, -- larger blocks can skip fewer tiles
}
