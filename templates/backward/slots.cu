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

// dQ is added up in pieces of 16 rows by this many columns.
constexpr int PIECE_COLUMNS = ${layout.piece_columns}, PIECES_ACROSS = ${layout.pieces_across};

// After the statistics: a number of the features' for each 16 rows, how many tiles have added to dQ, and dQ.
constexpr u32 ROW_SHARES = ${layout.slot.row_shares}, RANKS = ${layout.slot.ranks}, SUMS = ${layout.slot.sums};
constexpr u32 SLOT_BYTES = ${layout.slot.bytes};

// Ordered so that the four rows that a lane has of every 16 lie together.
DEVICE u32 statistic_offset(Statistic which, u32 row) {
  return 4 * (which * BLOCK_M + row / 16 * 16 + row % 8 / 2 * 4 + row / 8 % 2 * 2 + row % 2);
}

@if key.ragged then
// A sequence's slots begin where those of the sequences before it must have ended, which needs no count of them.
DEVICE u32 slots_per_head(const Params &params) { return params.q_length / BLOCK_M + params.batch; }
DEVICE u32 first_slot(const Params &, Block sequence) { return (u32)sequence.q_start / BLOCK_M + sequence.batch; }

DEVICE Block rows_in_slot(const Params &params, u32 slot) {
  if (params.batch == 0) return {};
  u32 found = 0;
  ROLLED for (u32 count = sequence_count(params), half; (half = count / 2) > 0; count -= half)
    if (first_slot(params, sequence_at(params, found + half)) <= slot) found += half;
  Block rows = sequence_at(params, found);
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

// For the kernels before and after the main one, which have a CTA for each slot and a warp for each 16 rows of it.
constexpr u32 SLOT_THREADS = 2 * BLOCK_M;
DEVICE bool has_slot(const Params &params, u32 index) { return index < slots_per_head(params) * params.heads; }

DEVICE Block rows_of_warp(const Params &params, u32 index) {
  Block rows = rows_in_slot(params, index % slots_per_head(params));
  rows.head = index / slots_per_head(params);
  return rows.down(thread_index() / 32 * 16);
}

// dQ's sums lie in the order of the registers that hold them, so a warp's additions are contiguous.
DEVICE constexpr u32 sums_offset(u32 row, u32 column) { return 4 * (row * HEAD_DIM + column * 16); }
DEVICE u64 sums_at(u64 slot, u32 row, u32 column) {
  return slot + SUMS + sums_offset(row, column) + ${ptx.vector_adds and 16 or 4} * lane_index();
}
