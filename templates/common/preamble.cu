@for _, part in ipairs({
@  "basics", "fragments", "accumulators", layout.descaled and "e4m3", "sequences", "range", "mask", "blocks", "fill",
@  layout.checked and "check", key.cache and "append", key.quantize and "center", key.quantize and "quantize",
@  key.sinks and "sinks", layout.packed and "merge",
@}) do
@  if part then
${include("common/" .. part .. ".cu")}

@  end
@end
${include("common/softmax.cu")}
@if layout.descaled then

${include("common/descales.cu")}
@end
