// ---- Scheduler: numbers a call's work items, and hands each CTA its own ----
//
// The pass's `Work` says what the items are and in which order they go. The `Deal` says which numbers a CTA gets.

@if key.ragged then
DEVICE u32 block_count(const Params &params) {
  return global_load_word(blocks_before(params, params.batch)) * Work::heads(params);
}

// Sequences go one after another.
DEVICE Block block_at(const Params &params, u32 index) {
  const u32 heads = Work::heads(params);
  Block block = sequence_at<true>(params, search(blocks_before(params, 0), params.batch, index / heads));
  index -= global_load_word(blocks_before(params, block.batch)) * heads;
  const HeadAndStart at = Work::order(params, index, heads, block.q_length, block.kv_length);
  block.head = at.head, block.row = at.start;
  return block;
}
@else
DEVICE u32 block_count(const Params &params) {
  return Work::blocks_of_head(params, params.q_length, params.kv_length) * Work::heads(params) * params.batch;
}

${include("work/dense_order.cu")}
@end

DEVICE u32 item_count(const Params &params) { return Work::items_in(params, block_count(params)); }

${include("work/deal_" .. layout.deal .. ".cu")}

struct Scheduler {
  Deal deal;

  // Returns whether there was one left.
  DEVICE bool next(const Params &params, Work::Item &item) {
    if (!deal.draw(params)) return false;
    item = Work::item(params, block_at(params, Work::block_number(params, deal.index)), deal.index);
    return true;
  }
};
