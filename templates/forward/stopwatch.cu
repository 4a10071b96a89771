// Adds up each warp's cycles and iterations in the steady loop, for `flasht profile`.
// The start is subtracted from the total at once, so that the loop has no extra register to carry.
DEVICE void start_stopwatch(const Params &params, int iterations) {
  if (lane_index() != 0) return;
  global_add_wide(params.workspace + 24, iterations);
  global_add_wide(params.workspace + 16, -read_clock());
}

DEVICE void stop_stopwatch(const Params &params) {
  if (lane_index() == 0) global_add_wide(params.workspace + 16, read_clock());
}
