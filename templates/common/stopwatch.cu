// ---- Stopwatch: adds up each warp's cycles and iterations in the steady loop, for `flasht profile` ----

struct Stopwatch {
  const int iterations;
  const u32 start = read_clock();

  DEVICE void stop(const Params &params) const {
    const u32 cycles = read_clock() - start;
    if (lane_index() != 0 || iterations <= 0) return;
    global_add_wide(params.workspace + 16, cycles);
    global_add_wide(params.workspace + 24, iterations);
  }
};
