${include("work/counter.cu")}

// Every item comes from a counter, so a CTA may wait for those with earlier items: they are sure to be running.
// A whole ${layout.drawn_at and "CTA" or "warp"} asks.
struct Deal {
  static constexpr int COUNTERS = 2;  // one for each sweep
  const int sweep = 0;
  u32 index = 0;

  DEVICE Counter counter(const Params &params) const { return {params.workspace + 16 * sweep}; }

  // The kernel before does this.
  static DEVICE void open(const Params &params) {
    if (cta_index() == 0 && thread_index() < COUNTERS) Deal{int(thread_index())}.counter(params).open(params);
  }

  // None is left once the workspace is lost, since an item that another call drew would be waited for in vain.
  DEVICE u32 draw_number(const Params &params) const {
    const u32 number = counter(params).draw(params);
    if (number == Counter::SPOILED) give_up_workspace(params);
    return owns_workspace(params) ? number : ~0u;
  }

  DEVICE bool draw(const Params &params) {
@if layout.drawn_at then
    if (thread_index() == 0) shared_store_word(shared_base() + ${layout.drawn_at}, draw_number(params));
    cta_sync();
    index = warp_uniform(shared_load_word(shared_base() + ${layout.drawn_at}));
    return index < warp_uniform(item_count(params));
@else
    index = warp_uniform(lane_index() == 0 ? draw_number(params) : 0);
    return index < item_count(params);
@end
  }
};
