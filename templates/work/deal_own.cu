// The grid has a CTA for each item.
struct Deal {
  const u32 index = cta_index();
@if layout.plans then
  bool has_drawn = false;
@end

  DEVICE bool draw(const Params &params) {
@if layout.plans then
    return has_drawn ? false : (has_drawn = true, index < warp_uniform(item_count(params)));
@elseif key.ragged then
    return index < warp_uniform(item_count(params));  // the host knows only a bound
@else
    return true;
@end
  }
};
