@local lists = layout.has_tile_lists
@local parts = {
@  "basics.cu", "tile/fragment.cu", "tile/staging.cu", "tile/store.cu", layout.has_residual and "tile/residual.cu",
@  "work/sequences.cu", "work/range.cu", "work/keys.cu",
@  "work/fill.cu", (lists or layout.plans or key.ragged) and "tile/cta_sums.cu",
@  lists and "work/tile_lists.cu", lists and "work/byte_masks.cu", lists and "work/lister.cu",
@}
${include_all(parts)}
