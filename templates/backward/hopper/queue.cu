// They come and go with Q.
DEVICE Statistics statistics_beside(const QRing &q) {
  return {shared_base() + ${at.statistics} + q.stage * STATISTICS_BYTES};
}

// A work item names a tile and a part. A negative first key means that none is left.
@local fields = {}
@for _, field in ipairs(layout.block_fields) do
@  fields[#fields + 1] = field == "row" and "tile.first_key" or "tile.sequence." .. field
@end
@for _, field in ipairs(layout.part_fields) do
@  fields[#fields + 1] = "tile.part." .. field
@end
struct WorkQueue : Ring<${layout.queue_slots}, ${at.queue_barriers}> {
  DEVICE u32 word(int index) const { return shared_base() + ${at.queue} + 4 * (${#fields} * stage + index); }

  DEVICE void post(KeyTile tile) {
    await_free();
@for index, field in ipairs(fields) do
    shared_store_word(word(${index - 1}), ${field});
@end
    mbarrier_arrive_if(true, full());
    advance();
  }

  DEVICE bool take(KeyTile &tile) {
    await_full();
    tile = {};
@for index, field in ipairs(fields) do
    ${field} = warp_uniform(shared_load_word(word(${index - 1})));
@end
    release();
    return tile.first_key >= 0;
  }
};
