@local parts = {
@  "preamble.cu", "tile/writer.cu", "backward/slots.cu", "backward/work.cu", "work/scheduler.cu", "backward/visits.cu",
@  layout.checked and "work/check.cu", "backward/places.cu", "work/mask.cu", "features/hooks.cu",
@  "backward/gradients.cu", "backward/prepare.cu", "backward/results.cu",
@}
${include_all(parts)}
