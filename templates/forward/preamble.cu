@for _, part in ipairs({
@  "basics", "tile/fragments", "forward/accumulators", layout.has_e4m3 and "features/fp8/e4m3", "work/sequences", "work/range", "forward/mask", "work/blocks", "work/fill",
@  layout.checked and "work/check", key.cache and "features/cache/append", key.quantize and "features/fp8/center", key.quantize and "features/fp8/quantize",
@  key.sinks and "features/sinks", layout.packs_heads and "merge/merge",
@}) do
@  if part then
${include(part .. ".cu")}

@  end
@end
${include("softmax/softmax.cu")}
@if layout.has_e4m3 then

${include("features/fp8/descales.cu")}
@end
