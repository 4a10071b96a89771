${include("work/trusted_count.cu")}

// Items go round the grid.
struct Deal {
  u32 index = cta_index();
  bool started = false;

  DEVICE bool draw(const Params &params) {
    const u32 count = trusted_count(params);
    if (started && index < count) index += cta_count();
    started = true;
    return index < count;
  }
};
