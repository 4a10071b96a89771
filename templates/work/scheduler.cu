// ---- Deck: hands out this CTA's blocks ----

// What another call has written into the counts and lists could be endless.
DEVICE u32 blocks_to_deal(const Params &params) {
  const u32 count = block_count(params);
  return ${(key.ragged or layout.has_tile_lists) and "owns_workspace(params) ? count : 0" or "count"};
}

@if schedule.deal == "dynamic" then
${include("work/counter.cu")}

// The first block is the CTA's own; the rest come from a counter in the workspace. That may hold anything, so CTA 0
// opens it, and the last draw closes it again. A kernel to zero it would cost a launch.
// If it is spoiled, CTAs do without it: each computes every block that is its own in a round of the grid.
struct Deck {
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
    const int count = blocks_to_deal(params);
    if (index < 0) {
      index = cta_index();
      if (index == 0 && count > cta_count()) Counter{params.workspace}.open(params);
    } else if (count <= cta_count()) {
      index = count;
    } else if (index < count && has_counter) {
      const u32 number = draw_number(params, count);  // one draw follows each block
      has_counter = number != NO_NUMBER;
      if (number >= count - 1) Counter{params.workspace}.close();
      index = cta_count() + (has_counter ? number : cta_index());
    } else if (index < count) {
      index += cta_count();
    }
    return index < count;
  }
};
@else
// They go round the grid.
struct Deck {
  u32 index = cta_index();
  bool started = false;

  DEVICE bool draw(const Params &params) {
    const u32 count = blocks_to_deal(params);
    if (started && index < count) index += cta_count();
    started = true;
    return index < count;
  }
};
@end
