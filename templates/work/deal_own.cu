// The grid has a CTA for each item, which asks once.
struct Deal {
  const u32 index = cta_index();

  DEVICE bool draw(const Params &params) const {
@if key.ragged then
    return index < warp_uniform(item_count(params));  // the host knows only a bound
@else
    return true;
@end
  }
};
