-- Kernels before turn 16-bit q, K and V into e4m3.

---@type Feature
return {
  uses_workspace = true,
  hooks = "features/fp8/offsets.cu",
  changes_results = true,
  kernels = { "features/fp8/center.cu", "features/fp8/quantize.cu" },
  launches = function(record)
    record:helper("flasht_center_keys", "per_kv_head"):helper("flasht_quantize", "per_descale")
  end,
}
