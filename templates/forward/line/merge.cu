// ---- The kernel after a planned call joins the pieces of each block that was cut ----

// A track's piece before a cut, and then the pieces after that cut and the following ones.
struct Pieces : SplitParts {
  static constexpr int AT_ONCE = 3;  // most blocks have no more, and few registers let more CTAs start together
  const u32 track, lanes, pieces, down;

  DEVICE int count(const Params &) const { return pieces; }
  static DEVICE bool is_filled(const Part &) { return false; }
  DEVICE Part load(const Params &params, u64, u64, int column, int index) const {
    const u32 slot = index == 0 ? slot_before_cut(track - lanes) : slot_after_cut(track + (index - 1) * lanes);
    return load_partial(params, slot * BLOCK_M + down, column);
  }
};

// A whole CTA asks.
DEVICE bool is_stale(const Params &params, Line line) {
  bool differs = line.maker != params.plan_digest;
  ROLLED for (u32 i = thread_index(); i < params.batch; i += MERGERS)
    differs |= global_load_word(digest_address(params, i)) != digest_of(measured_sequence(params, i));
  return cta_any(differs);
}

// A CTA has MERGED_ROWS rows of the block that its track's run begins in.
DEVICE void merge_pieces(const Params &params, Line line) {
  constexpr u32 EIGHTS = VALUE_DIM / 8;
  const u32 track = cta_index() % params.tracks, first_row = cta_index() / params.tracks * MERGED_ROWS;
  if (track < line.lanes || track >= line.tracks) return;
  const Cut cut = cut_at(params, track / line.lanes);
  const u32 pieces = min(cut.pieces, (line.tracks - 1 - track) / line.lanes + 2);
  if (pieces == 0 || cut.sequence >= params.batch) return;
  const Block block = line.block_of(params, sequence_at(params, cut.sequence), cut.unit, track);
  if (mistake_of(block) || (u32)block.head >= Work::heads(params)) return;
  ROLLED for (u32 i = thread_index(); i < MERGED_ROWS * EIGHTS; i += MERGERS) {
    const u32 down = first_row + i / EIGHTS;
    if (!row_exists(params, block, down)) return;
    const Pieces parts = {{}, track, line.lanes, pieces, down};
    const Place place = query_place(params, query_at(params, block, down));
    merge_columns(params, parts, place, lse_index(params, block, down), i % EIGHTS * 8);
  }
}

KERNEL(MERGERS, 4) void flasht_merge_pieces(ARGUMENT(Params) params) {
  await_predecessor(params);
  const Line line = Line::of(params);
  if (cta_any(thread_index() == 0 && !owns_workspace(params))) return spoil_results(params, thread_index(), MERGERS);
  if (shares_plan(params) && is_stale(params, line)) {
    if (thread_index() == 0) report(params, STALE_PLAN, 0);
    return spoil_results(params, thread_index(), MERGERS);
  }
@if key.ragged then
  if (shares_plan(params)) fill_other_queries(params, sequence_count(params));
@end
  merge_pieces(params, line);
}
