-- A user's mask, which is a function of a score's place.

---@type Feature
return {
  helpers = '${include("mods/operations.cu")}',
  mask = "MaskMod{}",
  mask_type = "features/mask_mod.cu",
  fine_mask = true,
  caps_lengths = true,
  schedule = { deal = "dynamic", v_ahead = 0 },
  most_rows = 128, -- larger blocks can skip fewer tiles
  registers = 0.25,
}
