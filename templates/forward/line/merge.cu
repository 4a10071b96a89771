// ---- The kernel after a planned call joins the pieces of each block that was cut ----

// A track's piece before a cut, and then the pieces after that cut and the following ones.
struct Pieces : SplitParts {
  static constexpr int AT_ONCE = VALUE_DIM > 256 ? 3 : 6;  // a wide row's threads go round several times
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

// A CTA has MERGED_ROWS rows of the block that its track's run begins in. It finds them while the main kernel runs.
struct Merger {
  const u32 track, first_row;
  u32 pieces = 0;
  Block block = {};

  DEVICE Merger(const Params &params, Line line)
      : track(cta_index() % params.tracks), first_row(cta_index() / params.tracks * MERGED_ROWS) {
    if (track < line.lanes || track >= line.tracks) return;
    const Cut cut = cut_at(params, track / line.lanes);
    if (cut.pieces == 0 || cut.sequence >= params.batch) return;
    block = line.block_of(params, sequence_at(params, cut.sequence), cut.unit, track);
    if (!mistake_of(block) && (u32)block.head < Work::heads(params) && row_exists(params, block, first_row))
      pieces = min(cut.pieces, (line.tracks - 1 - track) / line.lanes + 2);
  }

  DEVICE void run(const Params &params, u32 lanes) const {
    constexpr u32 EIGHTS = VALUE_DIM / 8;
    ROLLED for (u32 i = thread_index(); i < MERGED_ROWS * EIGHTS && pieces > 0; i += MERGERS) {
      const u32 down = first_row + i / EIGHTS;
      if (!row_exists(params, block, down)) return;
      const Pieces parts = {{}, track, lanes, pieces, down};
      const Place place = query_place(params, query_at(params, block, down));
      merge_columns(params, parts, place, lse_index(params, block, down), i % EIGHTS * 8);
    }
  }
};

// Each track's first CTA also sees to the call as a whole.
KERNEL(MERGERS, 2) void flasht_merge_pieces(ARGUMENT(Params) params) {
@if layout.overlap then
  let_next_kernel_start();
  run_beside_previous_kernel();
@end
  const Line line = Line::of(params);
  const Merger merger(params, line);
  if (merger.first_row > 0 && merger.pieces == 0) return;
  const bool stale = shares_plan(params) && is_stale(params, line);
  await_predecessor(params);
  const u32 stamp = global_load_latest(stamp_address(params));
  if (!stale && stamp == (u32)params.call) merger.run(params, line.lanes);
  if (merger.first_row > 0) return;

  const bool is_lost = cta_any(stamp != (u32)params.call);
  if (thread_index() == 0 && is_lost) give_up_workspace(params);
  if (thread_index() == 0 && stale) report(params, STALE_PLAN, 0);
  if (is_lost || stale) return spoil_results(params, thread_index(), MERGERS, cta_index(), params.tracks);
@if key.ragged then
  if (shares_plan(params)) fill_other_queries(params, sequence_count(params), params.tracks);
@end
}
