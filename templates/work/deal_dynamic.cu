${include("work/trusted_count.cu")}

${include("work/counter.cu")}

// The first item is the CTA's own; the rest come from a counter in the workspace. That may hold anything, so CTA 0
// opens it, and the last draw closes it again. A kernel to zero it would cost a launch.
// If it is spoiled, CTAs do without it: each computes every item that is its own in a round of the grid.
struct Deal {
  static constexpr u32 NO_NUMBER = ~0u, ATTEMPTS = 1024;  // CTA 0 opens the counter long before those are used up
  int index = -1;
  bool has_counter = true;

  static DEVICE u32 draw_number(const Params &params, u32 count) {
    ROLLED for (u32 attempt = 0; attempt < ATTEMPTS; attempt++) {
      const u32 drawn = Counter{params.workspace}.draw(params);
      if (drawn < count) return drawn;
    }
    return NO_NUMBER;
  }

  DEVICE bool draw(const Params &params) {
    const int count = trusted_count(params);
    if (index < 0) {
      index = cta_index();
      if (index == 0 && count > cta_count()) Counter{params.workspace}.open(params);
    } else if (count <= cta_count()) {
      index = count;
    } else if (index < count && has_counter) {
      const u32 number = draw_number(params, count);  // one draw follows each item
      has_counter = number != NO_NUMBER;
      if (number >= count - 1) Counter{params.workspace}.close();
      index = cta_count() + (has_counter ? number : cta_index());
    } else if (index < count) {
      index += cta_count();
    }
    return index < count;
  }
};
