// A work item tells the CTA what to do next. PAUSE and STOP carry a block past the last row, which has no keys.
// STOP's head is 1 if the call has lost its workspace.
enum Order : int { COMPUTE, COMPUTE_EXACTLY, PAUSE, STOP };
struct WorkItem {
  Block block;
  int order;
};

constexpr int QUEUE_SLOTS = ${layout.queue_slots};
struct WorkQueue : Ring<QUEUE_SLOTS, ${layout.at.queue_barriers}> {
  DEVICE u32 slot() const { return shared_base() + ${layout.at.queue} + ${layout.item_bytes} * stage; }
  DEVICE u32 failure_flag() const { return slot() + ${layout.item_bytes - 16}; }
@local fields = {}
@for index, field in ipairs(layout.block_fields) do
@  fields[index] = "item.block." .. field
@end
@table.insert(fields, 4, "item.order")
  DEVICE WorkItem read() const {
    WorkItem item;
    Words words;
@for index, field in ipairs(fields) do
@  if index % 4 == 1 then
    words = shared_load(slot() + ${4 * (index - 1)});
@  end
    ${field} = words.at[${(index - 1) % 4}];
@end
    return item;
  }
  // These two are for a whole warp.
  DEVICE WorkItem look() const {
    await_full();
    const WorkItem item = read();
    return {warp_uniform(item.block), warp_uniform(item.order)};
  }
  DEVICE WorkItem take() {
    const WorkItem item = look();
    return release(), item;
  }
  DEVICE void post(WorkItem item) {
@for first = 1, #fields, 4 do
    shared_store(slot() + ${4 * (first - 1)},
                 {{(u32)${table.concat(fields, ", (u32)", first, math.min(first + 3, #fields))}}});
@end
    mbarrier_arrive_if(true, full());
    advance();
  }
};

// Calls visit(block, tiles) for each item. A whole warp does so.
template <bool RELEASES = true, class Visit> DEVICE void each_item(const Params &params, Visit visit) {
  ROLLED for (WorkQueue queue;; warp_sync()) {
    const WorkItem item = queue.look();
    RELEASES ? queue.release() : queue.advance();
    if (item.order == STOP) return;
    visit(item.block, key_tiles(params, item.block, BLOCK_M).count);
  }
}

// The K and V loader asks for each item just in time, so that no CTA hoards work.
DEVICE u32 work_wanted() { return shared_base() + ${layout.at.wanted_barrier}; }
