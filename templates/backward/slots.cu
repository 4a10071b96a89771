// ---- Slots: what the workspace holds for each block of query rows ----

// A weight is 2^((score - TOP) x scale_log2 - SHIFT). TOP is 0 unless the LSE is too large to be exact.
// DELTA is rowsum(dO x O), less the LSE's gradient.
enum Statistic { SHIFT, DELTA, TOP, STATISTICS };
constexpr u32 STATISTICS_BYTES = ${layout.statistics_bytes};

@if layout.has_gains then
// dS can overflow fp16 where no gradient does. So a block's dS, and its DELTA, are multiplied by a power of two.
constexpr u32 GAIN = 4 * STATISTICS * BLOCK_M;
DEVICE float gain_in(u64 slot) { return load_float(slot + GAIN, 0); }
@else
DEVICE float gain_in(u64) { return 1.f; }
@end

// After the statistics: a number of the features' for each 16 rows, and how many tiles have added to dQ.
constexpr u32 ROW_SHARES = ${layout.slot.row_shares}, RANKS = ${layout.slot.ranks}, SLOT_BYTES = ${layout.slot.bytes};

// Ordered so that the four rows that a lane has of every 16 lie together.
DEVICE u32 statistic_offset(Statistic which, u32 row) {
  return 4 * (which * BLOCK_M + row / 16 * 16 + row % 8 / 2 * 4 + row / 8 % 2 * 2 + row % 2);
}

@if key.ragged then
// Of those that come before the first for which the test fails. The first sequence counts in any case.
template <class Test> DEVICE Block last_sequence_where(const Params &params, Test test) {
  u32 found = 0;
  ROLLED for (u32 count = sequence_count(params), half; (half = count / 2) > 0; count -= half)
    if (test(sequence_at(params, found + half))) found += half;
  return sequence_at(params, found);
}

// A sequence's slots begin where those of the sequences before it must have ended, which needs no count of them.
DEVICE u32 slots_per_head(const Params &params) { return params.q_length / BLOCK_M + params.batch; }
DEVICE u32 first_slot(const Params &, Block sequence) { return (u32)sequence.q_start / BLOCK_M + sequence.batch; }

DEVICE Block rows_in_slot(const Params &params, u32 slot) {
  if (params.batch == 0) return {};
  Block rows = last_sequence_where(params, [&](Block sequence) { return first_slot(params, sequence) <= slot; });
  if (slot < first_slot(params, rows)) rows.q_length = 0;
  else rows.row = min(slot - first_slot(params, rows), blocks_in(params, rows.q_length)) * BLOCK_M;
  return rows;
}
@else
DEVICE u32 slots_per_head(const Params &params) { return params.batch * blocks_in(params, params.q_length); }
DEVICE u32 first_slot(const Params &params, Block sequence) {
  return sequence.batch * blocks_in(params, params.q_length);
}

DEVICE Block rows_in_slot(const Params &params, u32 slot) {
  const u32 blocks = blocks_in(params, params.q_length);
  return {int(slot / blocks), 0, int(slot % blocks * BLOCK_M)};
}
@end

DEVICE u64 slot_address(const Params &params, u32 index) { return params.query_slots + u64(index) * SLOT_BYTES; }

DEVICE u64 slot_of(const Params &params, Block rows) {
  return slot_address(params, rows.head * slots_per_head(params) + first_slot(params, rows) + (u32)rows.row / BLOCK_M);
}

DEVICE void await_rank(const Params &params, u64 counter, u32 rank) {
  global_await_count(counter, rank, stamp_address(params), params.call);
}

// The kernels before and after the main one have a CTA for each slot, with a warp for each 16 rows of it. Further
// CTAs see to the split tiles.
constexpr u32 SLOT_THREADS = 2 * BLOCK_M;
DEVICE u32 slot_count(const Params &params) { return slots_per_head(params) * params.heads; }

DEVICE Block block_in_slot(const Params &params, u32 index) {
  Block rows = rows_in_slot(params, index % slots_per_head(params));
  rows.head = index / slots_per_head(params);
  return rows;
}
