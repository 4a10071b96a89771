// What another call has written into the counts and lists could be endless.
DEVICE u32 trusted_count(const Params &params) {
  const u32 count = item_count(params);
  return ${(key.ragged or layout.has_tile_lists) and "owns_workspace(params) ? count : 0" or "count"};
}
