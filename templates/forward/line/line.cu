// ---- The line: how a plan divides an uneven batch ----
//
// Blocks that are too long to deal out whole lie end to end on a line, which is cut into equal runs. A run goes to
// as many CTAs as there are lanes, and these tracks take neighbouring blocks of one head, to share its keys in L2.
// If each head has one block, they take neighbouring heads, whose keys memory serves best together.
// A unit is such a group of blocks. A plan may be stale or unmade, so nothing read from it is trusted.

constexpr u32 MOST_TRACKS = ${layout.most_tracks}, MOST_LANES = 4;
constexpr u32 WHOLE_UNIT = 1 << 16;

// A run begins `fraction` of the way through a unit's tiles. The first cut in a unit counts the unit's pieces.
struct Cut { u32 sequence, unit, fraction, pieces; };

DEVICE bool is_planned(const Params &params) { return params.tracks > 0; }
DEVICE bool shares_plan(const Params &params) { return params.plan != params.workspace; }

// After the findings come a header, the cuts, and a digest of each sequence.
DEVICE u64 plan_header(const Params &params) { return (has_bad_page(params, params.batch) + 15) / 16 * 16; }
DEVICE u64 cut_address(const Params &params, u32 index) { return plan_header(params) + 16 * (1 + index); }
DEVICE u64 digest_address(const Params &params, u64 sequence) {
  return cut_address(params, MOST_TRACKS + 1) + 4 * sequence;
}

DEVICE Cut as_cut(Words words) { return {words.at[0], words.at[1], words.at[2], words.at[3]}; }
DEVICE Cut cut_at(const Params &params, u32 index) { return as_cut(global_load(cut_address(params, index))); }

struct Line {
  u32 lanes, tracks;
  u64 maker;  // the plan_digest of the call that made it

  static DEVICE Line of(const Params &params) {
    const Words header = global_load(plan_header(params));
    return {min(max(header.at[0], 1u), MOST_LANES), min(header.at[1], (u32)params.tracks),
            header.at[2] | u64(header.at[3]) << 32};
  }
  DEVICE void store(const Params &params) const {
    global_store_if(true, plan_header(params), {{lanes, tracks, u32(maker), u32(maker >> 32)}});
  }

  static DEVICE u32 blocks_of(const Params &params, Block sequence) {
    return blocks_in(params, sequence_of(params, sequence).q_length);
  }
  DEVICE u32 units_of(const Params &params, Block sequence) const {
    const u32 blocks = blocks_of(params, sequence), heads = Work::heads(params);
    return blocks == 1 ? (heads + lanes - 1) / lanes : (blocks + lanes - 1) / lanes * heads;
  }
  // Its head or its rows may lie past the last.
  DEVICE Block block_of(const Params &params, Block sequence, u32 unit, u32 track) const {
    const u32 blocks = blocks_of(params, sequence), per_head = (blocks + lanes - 1) / lanes;
    if (blocks <= 1) return sequence.head = unit * lanes + track % lanes, sequence;
    sequence.head = unit / per_head, sequence.row = (unit % per_head * lanes + track % lanes) * BLOCK_M;
    return sequence;
  }
};

// Only a run's two ends can be pieces, so a track has two slots for their results.
DEVICE int slot_after_cut(u32 track) { return 2 * track; }
DEVICE int slot_before_cut(u32 track) { return 2 * track + 1; }

// With all that the plan depends on, but not its pages, which other CTAs are checking meanwhile.
DEVICE Block measured_sequence(const Params &params, u32 batch) {
  Block block = {int(batch)};
  const Spans spans = spans_of(params, batch);
@if key.ragged then
  block.q_start = spans.queries.start, block.q_length = spans.queries.length;
@end
  measure_cache(params, spans, block);
  return block;
}

DEVICE u32 digest_of(Block sequence) {
  const auto mix = [](u32 digest, u32 number) { return (digest ^ digest >> 15 ^ number) * 0x9e3779b1; };
  const u32 of_keys = mix(mix(0, sequence.kv_start), sequence.kv_length);
  return ${key.ragged and "mix(mix(of_keys, sequence.q_start), sequence.q_length)" or "of_keys"};
}
