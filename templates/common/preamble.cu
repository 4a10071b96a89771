@for _, part in ipairs({ "basics", "fragments", "accumulators", "sequences", "range", "mask", "blocks" }) do
${include("common/" .. part .. ".cu")}

@end
@if key.cache then
${include("common/append.cu")}

@end
@if layout.packed then
${include("common/merge.cu")}

@end
${include("common/softmax.cu")}
