-- K and V are a cache, perhaps in pages, to which a kernel before appends. cache.cu finds the keys.

---@type Feature
return {
  uses_workspace = true,
  schedule = { deal = "dynamic", v_ahead = 0 },
  kernels = { "features/cache/append.cu" },
  launches = function(record)
    record:helper("flasht_append", "per_sm when=appending")
  end,
}
