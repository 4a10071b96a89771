struct Span {
  int start, length;

  DEVICE bool holds(int row) const { return row >= start && row < start + length; }
};

// A sequence's rows in q, and in K or among a cache's new keys. After a mistake both are empty.
struct Spans {
  Span queries, keys;
  Mistake mistake;
};

DEVICE Span span_of(u64 offsets, u64 used, u32 sequence, u32 total, int longest, Mistake &mistake) {
  const u32 start = load_int(offsets, sequence), end = load_int(offsets + 4, sequence);
  const u32 length = used ? load_int(used, sequence) : end - start;
@if features.have.caps_lengths then
  if (!mistake && length > longest && length <= end - start) mistake = LONGER_THAN_MASK;
@end
  if (!mistake && length > end - start) mistake = BAD_SEQUSED;
  if (start > end || end > total) mistake = BAD_OFFSETS;
  return {min(max(int(start), 0), int(total)), int(length)};
}

// A ragged sequence that has blocks is known to be SOUND, which saves the producers registers.
template <bool SOUND = false> DEVICE Spans spans_of(const Params &params, u32 sequence) {
  Spans spans = {{0, params.q_length}, {0, params.new_length}, NO_MISTAKE};
@if key.ragged then
  spans.queries = span_of(params.q_offsets, params.q_used, sequence, params.q_length, params.longest_q, spans.mistake);
@end
@if key.cache then
  if (params.kv_offsets)
    spans.keys = span_of(params.kv_offsets, 0, sequence, params.new_length, params.new_length, spans.mistake);
@else
  spans.keys = span_of(params.kv_offsets, params.kv_used, sequence, params.kv_length, params.longest_kv, spans.mistake);
@end
  if (SOUND) spans.mistake = NO_MISTAKE;
  if (spans.mistake) spans.queries.length = spans.keys.length = 0;
  return spans;
}

// The last of `count` ascending numbers that is at most `value`, or else the first.
DEVICE u32 search(u64 numbers, u32 count, int value) {
  u32 found = 0;
  ROLLED for (u32 half; (half = count / 2) > 0; count -= half)
    if (load_int(numbers, found + half) <= value) found += half;
  return found;
}

// How many sequences come before the first whose offsets fall. A whole CTA asks.
template <u32 THREADS> DEVICE u32 count_ascending(u64 offsets, u32 batch) {
  const auto falls = [&](u32 i) { return load_int(offsets + 4, i) < load_int(offsets, i); };
  bool found = false;
  ROLLED for (u32 i = thread_index(); i < batch; i += THREADS) found |= falls(i);
  if (!cta_any(found)) return batch;
  u32 count = 0;
  ROLLED while (count < batch && !falls(count)) count++;
  return count;
}
@if layout.checked or layout.plans then
@  local findings = layout.plans and "params.plan" or "params.workspace"

// flasht_check_sequences leaves these findings in the workspace, or in a plan.
// The sequences before any whose offsets fall. Those after may overlap others, so they take no part.
DEVICE u64 ordered_sequences(const Params &params) { return ${findings} + 32; }
// The blocks of one head that come before each sequence, and then their total.
DEVICE u64 blocks_before(const Params &params, u64 sequence) { return ${findings} + 36 + 4 * sequence; }
DEVICE u64 has_bad_page(const Params &params, u64 sequence) {
  return blocks_before(params, params.batch + 1 + sequence);
}
@end

DEVICE u32 sequence_count(const Params &params) {
  return ${key.ragged and "min(global_load_word(ordered_sequences(params)), (u32)params.batch)" or "params.batch"};
}
