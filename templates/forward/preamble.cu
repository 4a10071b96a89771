@local plans = layout.plans
@local parts = {
@  "preamble.cu", "forward/tiles.cu", "forward/work.cu", plans and "forward/line/line.cu",
@  plans and "forward/line/scheduler.cu" or "work/scheduler.cu", (plans or layout.checked) and "work/check.cu",
@  "forward/places.cu", "work/mask.cu", "features/hooks.cu", "softmax/softmax.cu", "forward/output.cu",
@  "forward/weights.cu", "forward/walk.cu", layout.packs_heads and "forward/splits.cu",
@  plans and "forward/line/merge.cu", table.unpack(features:all("kernels")),
@}
${include_all(parts)}
