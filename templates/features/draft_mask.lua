-- A boolean for each row and each of the last q_length keys, which are the draft tokens of speculative decoding.

---@type Feature
return {
  hooks = "features/draft_mask.cu",
  first_hooked_key = "sequence.kv_length - sequence.q_length",
  caps_lengths = true,
}
