@local parts = {
@  "preamble.cu", "tile/writer.cu", "backward/slots.cu", "backward/parts.cu", "backward/sums.cu", "backward/work.cu",
@  "work/scheduler.cu", "backward/visits.cu", layout.checked and "work/check.cu", "backward/places.cu", "work/mask.cu",
@  "features/hooks.cu", "backward/gradients.cu", "backward/prepare.cu", "backward/results.cu", "backward/finish.cu",
@}
${include_all(parts)}
