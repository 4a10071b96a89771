@if not key.ragged then
${include("work/dense_order.cu")}

@end
// ---- Scheduler: the tracks of a plan's line are its first items, and the blocks that it deals whole follow ----
//
// Without a plan, every block is dealt, in as many splits as the host has chosen.

DEVICE bool has_counts(const Params &params) { return ${key.ragged and "!params.checks_late" or "is_planned(params)"}; }

DEVICE u32 dealt_blocks(const Params &params) {
  const u32 most = blocks_in(params, params.q_length) ${key.ragged and "+" or "*"} params.batch;
  if (!has_counts(params)) return most * Work::heads(params);
  return min(global_load_word(blocks_before(params, params.batch)), most) * Work::heads(params);
}

DEVICE u32 track_items(const Params &params) { return is_planned(params) ? Line::of(params).tracks * SLICES : 0; }
DEVICE u32 item_count(const Params &params) {
  return track_items(params) + Work::items_in(params, dealt_blocks(params));
}

// The sequence that has this block of each head, and the blocks that come before it.
DEVICE u32 find_sequence(const Params &params, u32 block, u32 &before) {
  u32 sequence = 0;
@if key.ragged then
  if (!has_counts(params)) {
    ROLLED for (before = 0; sequence + 1 < params.batch; sequence++) {
      const u32 blocks = blocks_in(params, spans_of(params, sequence).queries.length);
      if (block < before + blocks || load_int(params.q_offsets + 4, sequence) < load_int(params.q_offsets, sequence)) break;
      before += blocks;
    }
    return sequence;
  }
@end
  sequence = search(blocks_before(params, 0), params.batch, block);
  return before = global_load_word(blocks_before(params, sequence)), sequence;
}

// Returns whether there is such a block.
DEVICE bool find_dealt_block(const Params &params, u32 index, Block &block) {
  const u32 heads = Work::heads(params);
@if not key.ragged then
  if (!has_counts(params)) return block = block_at(params, index), true;
@end
  u32 before;
  block = sequence_at(params, find_sequence(params, index / heads, before));
  index -= before * heads;
  const int q_length = sequence_of(params, block).q_length;
  if (index >= blocks_in(params, q_length) * heads) return false;
  if (blocks_in(params, q_length) == 1) return block.head = index, true;
  const HeadAndStart at = Work::order(params, index, heads, q_length, block.kv_length);
  block.head = at.head, block.row = at.start;
  return true;
}

${include("work/deal_" .. layout.deal .. ".cu")}

struct Scheduler {
  static constexpr u32 OFF_THE_LINE = ~0u;
  Deal deal;
  u32 sequence = OFF_THE_LINE, unit = 0;  // the next of this CTA's run

  DEVICE bool next_on_line(const Params &params, Block &block) {
    const Line line = Line::of(params);
    const u32 track = deal.index / SLICES, run = track / line.lanes;
    const Cut start = cut_at(params, run), end = cut_at(params, run + 1);
    ROLLED while (sequence < params.batch && sequence <= end.sequence) {
      if (sequence == end.sequence && unit >= end.unit + (end.fraction > 0)) break;
      const u64 counts = blocks_before(params, sequence);
      const bool is_dealt = load_int(counts, 1) != load_int(counts, 0);
      block = sequence_at(params, sequence);
      if (is_dealt || unit >= line.units_of(params, block)) {
        sequence++, unit = 0;
        continue;
      }
      const u32 from = sequence == start.sequence && unit == start.unit ? min(start.fraction, WHOLE_UNIT) : 0;
      const u32 to = sequence == end.sequence && unit == end.unit ? min(end.fraction, WHOLE_UNIT) : WHOLE_UNIT;
      block = line.block_of(params, block, unit++, track);
      if (!row_exists(params, block, 0) || block.head >= Work::heads(params)) continue;
      block = Work::item(params, block, deal.index);
      const u64 tiles = block.tile_count;
      block.split = from > 0 ? slot_after_cut(track) : to < WHOLE_UNIT ? slot_before_cut(track) : NOT_SPLIT;
      block.first_tile = (tiles * from + WHOLE_UNIT / 2) / WHOLE_UNIT;
      block.tile_count = (tiles * max(to, from) + WHOLE_UNIT / 2) / WHOLE_UNIT - block.first_tile;
      return true;
    }
    sequence = OFF_THE_LINE;
    return false;
  }

  // Returns whether there was one left. If not, `item` is untouched.
  DEVICE bool next(const Params &params, Block &item) {
    ROLLED for (Block block;;) {
      if (sequence != OFF_THE_LINE && next_on_line(params, block)) return item = block, true;
      if (!deal.draw(params)) return false;
      const u32 on_line = track_items(params), index = deal.index - on_line;
      if (deal.index < on_line) {
        const Cut start = cut_at(params, deal.index / SLICES / Line::of(params).lanes);
        sequence = start.sequence, unit = start.unit;
      } else if (find_dealt_block(params, Work::block_number(params, index), block)) {
        return item = Work::item(params, block, index), true;
      }
    }
  }
};
