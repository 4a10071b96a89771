struct Span {
  int start, length;

  DEVICE bool holds(int row) const { return row >= start && row < start + length; }
};

DEVICE int clamped(int value, int least, int most) { return min(max(value, least), most); }

// Whatever the arrays hold, the span lies within the tensor's `total` rows.
DEVICE Span span_of(u64 offsets, u64 used, u32 sequence, int total) {
  const int start = clamped(load_int(offsets, sequence), 0, total);
  const int slot = clamped(load_int(offsets + 4, sequence), start, total) - start;
  return {start, used ? clamped(load_int(used, sequence), 0, slot) : slot};
}

// The last of `count` ascending numbers that is at most `value`, or else the first.
DEVICE u32 search(u64 numbers, u32 count, int value) {
  u32 found = 0;
  ROLLED for (u32 half; (half = count / 2) > 0; count -= half)
    if (load_int(numbers, found + half) <= value) found += half;
  return found;
}
@if key.ragged then

DEVICE Span query_span(const Params &params, u32 sequence) {
  const Span span = span_of(params.q_offsets, params.q_used, sequence, params.q_length);
  return ${layout.bounded and "{span.start, min(span.length, params.longest_q)}" or "span"};
}
@end
@if not key.cache then

DEVICE Span key_span(const Params &params, u32 sequence) {
  const Span span = span_of(params.kv_offsets, params.kv_used, sequence, params.kv_length);
  return ${layout.bounded and "{span.start, min(span.length, params.longest_kv)}" or "span"};
}
@end
