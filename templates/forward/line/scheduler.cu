@if not key.ragged then
${include("work/dense_order.cu")}

@end
// ---- Scheduler: the tracks of a plan's line are its first items, and the blocks that it deals whole follow ----
//
// Without a plan, every block is dealt, in as many splits as the host has chosen.

DEVICE bool has_counts(const Params &params) { return ${key.ragged and "true" or "is_planned(params)"}; }

DEVICE u32 dealt_blocks(const Params &params) {
  const u32 most = blocks_in(params, params.q_length) ${key.ragged and "+" or "*"} params.batch;
  if (!has_counts(params)) return most * Work::heads(params);
  return min(global_load_word(blocks_before(params, params.batch)), most) * Work::heads(params);
}

DEVICE u32 track_items(const Params &params) { return is_planned(params) ? Line::of(params).tracks * SLICES : 0; }
DEVICE u32 item_count(const Params &params) {
  return track_items(params) + Work::items_in(params, dealt_blocks(params));
}

// Finding the first item takes a chain of loads. Idle threads shorten it, by bringing all that it may read into L1.
DEVICE void prefetch_for_scheduler(const Params &params, u32 thread) {
  const u64 finding = ordered_sequences(params) + 32 * thread;
  const u64 end = is_planned(params) ? cut_address(params, params.tracks + 1)
                                     : ${key.paged and "has_bad_page(params, params.batch)" or key.ragged and "has_bad_page(params, 0)" or 0};
  if (finding < end) prefetch_to_l1(finding);
  if (8 * thread >= params.batch) return;
  if (params.cache_lengths) prefetch_to_l1(params.cache_lengths + 32 * thread);
@if key.ragged then
  prefetch_to_l1(params.q_offsets + 32 * thread);
@end
}

// Returns whether there is such a block.
DEVICE bool find_dealt_block(const Params &params, u32 index, Block &block) {
  const u32 heads = Work::heads(params);
@if not key.ragged then
  if (!has_counts(params)) return block = block_at(params, index), true;
@end
  block = sequence_at(params, search(blocks_before(params, 0), params.batch, index / heads));
  index -= global_load_word(blocks_before(params, block.batch)) * heads;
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
      if (is_dealt || unit >= line.units_per_head(params, block) * Work::heads(params)) {
        sequence++, unit = 0;
        continue;
      }
      const u32 from = sequence == start.sequence && unit == start.unit ? min(start.fraction, WHOLE_UNIT) : 0;
      const u32 to = sequence == end.sequence && unit == end.unit ? min(end.fraction, WHOLE_UNIT) : WHOLE_UNIT;
      block = line.block_of(params, block, unit++, track);
      if (!row_exists(params, block, 0)) continue;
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

  // Returns whether there was one left.
  DEVICE bool next(const Params &params, Block &block) {
    ROLLED for (;;) {
      if (sequence != OFF_THE_LINE && next_on_line(params, block)) return true;
      if (!deal.draw(params)) return false;
      const u32 on_line = track_items(params), index = deal.index - on_line;
      if (deal.index < on_line) {
        const Cut start = cut_at(params, deal.index / SLICES / Line::of(params).lanes);
        sequence = start.sequence, unit = start.unit;
      } else if (find_dealt_block(params, Work::block_number(params, index), block)) {
        return block = Work::item(params, block, index), true;
      }
    }
  }
};
