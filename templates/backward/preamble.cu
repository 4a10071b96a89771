@for _, part in ipairs({ "basics", "fragments", "sequences", "range", "fill" }) do
${include("common/" .. part .. ".cu")}

@end
@for _, part in ipairs({
@  layout.listed and "common/explicit_masks", layout.listed and "common/tile_lists", key.dropout and "common/dropout",
@  "common/writer", "common/store", "backward/slots", "backward/visits", layout.checked and "common/check",
@  "backward/scores", "backward/prepare", "backward/results",
@}) do
@  if part then
${include(part .. ".cu")}

@  end
@end
