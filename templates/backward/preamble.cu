@for _, part in ipairs({ "basics", "tile/fragments", "work/sequences", "work/range", "work/fill" }) do
${include(part .. ".cu")}

@end
@for _, part in ipairs({
@  layout.has_tile_lists and "work/explicit_masks", layout.has_tile_lists and "work/tile_lists", key.dropout and "features/dropout",
@  "tile/writer", "tile/store", "backward/slots", "backward/visits", layout.checked and "work/check",
@  "backward/scores", "backward/prepare", "backward/results",
@}) do
@  if part then
${include(part .. ".cu")}

@  end
@end
