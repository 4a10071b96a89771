@local parts = {
@  "preamble.cu", "forward/tiles.cu", "forward/work.cu", "work/scheduler.cu", layout.checked and "work/check.cu",
@  "forward/places.cu", "work/mask.cu", "features/hooks.cu", "softmax/softmax.cu", "forward/output.cu",
@  "forward/weights.cu", "forward/walk.cu", layout.packs_heads and "forward/splits.cu",
@  table.unpack(features:all("kernels")),
@}
${include_all(parts)}
