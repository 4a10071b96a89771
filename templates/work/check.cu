// ---- Check: the first kernel of a ragged or paged call finds its mistakes, and counts a ragged batch's blocks ----

constexpr u32 CHECKERS = ${layout.helper_threads};
@if layout.plans then

${include_all({ "forward/line/planner.cu", layout.streams_keys and "forward/line/prefetch.cu" })}
@end
@if key.ragged then

DEVICE u32 blocks_of(const Params &params, Spans spans) {
  return Work::blocks_of_head(params, spans.queries.length, spans.keys.length);
}

// Each thread of one CTA counts a run of sequences.
DEVICE void count_blocks(const Params &params, u32 ordered) {
  const u32 run = params.batch / CHECKERS + 1;
  const u32 first = min(thread_index() * run, (u32)params.batch), end = min(first + run, (u32)params.batch);
  u32 count = 0;
  ROLLED for (u32 i = first; i < end && i <= ordered; i++) {
    const Spans spans = spans_of(params, i);
    if (spans.mistake) report(params, spans.mistake, i);
    count += blocks_of(params, spans);
  }
  if (thread_index() == 0) global_store_word(ordered_sequences(params), ordered);
@  if layout.plans then
  if (is_planned(params)) return Planner{params, ordered}.run();
@  end
  count = cta_sums<CHECKERS>(count).before;
  ROLLED for (u32 i = first; i < end; i++) {
    global_store_word(blocks_before(params, i), count);
    if (i < ordered) count += blocks_of(params, spans_of(params, i));
  }
  if (thread_index() == CHECKERS - 1) global_store_word(blocks_before(params, params.batch), count);
}

// The rows in no sequence, and those of a sequence with a mistake.
template <Span Spans::*SIDE, class Fill>
DEVICE void fill_other_rows(const Params &params, u32 ordered, u32 ctas, u64 offsets, int total, int heads, Fill fill) {
  // The last CTAs go first, since CTA 0 has the counting to do.
  for (int row = (ctas - 1 - cta_index()) * CHECKERS + thread_index(); row < total; row += ctas * CHECKERS) {
    bool spoiled = ordered < params.batch;
    if (ordered > 0) {
      const u32 nearest = search(offsets, ordered, row);
      const Spans spans = spans_of(params, nearest);
      if ((spans.*SIDE).holds(row)) continue;
      spoiled |= spans.mistake == BAD_OFFSETS ||
                 spans.mistake && row >= (spans.*SIDE).start && row < load_int(offsets + 4, nearest);
    }
    ROLLED for (int head = 0; head < heads; head++) fill(params, {0, head, row}, spoiled);
  }
}

DEVICE void fill_other_queries(const Params &params, u32 ordered, u32 ctas = cta_count()) {
  fill_other_rows<&Spans::queries>(params, ordered, ctas, params.q_offsets, params.q_length, params.heads, fill_query);
}

DEVICE void check_spans(const Params &params) {
  u32 ordered = count_ascending<CHECKERS>(params.q_offsets, params.batch);
@  if not key.cache then
  ordered = count_ascending<CHECKERS>(params.kv_offsets, ordered);
@  end
  if (cta_index() == 0) count_blocks(params, ordered);
  ${layout.plans and "if (!shares_plan(params)) " or ""}fill_other_queries(params, ordered);
@  if key.pass == "backward" then
  fill_other_rows<&Spans::keys>(params, ordered, cta_count(), params.kv_offsets, params.kv_length, params.kv_heads,
                                fill_key);
@  end
}
@end
@if key.paged then

@  if layout.may_check_late then
// The main kernel has read zeros in place of the pages that do not exist.
DEVICE void spoil_sequence(const Params &params, int batch) {
@    if key.ragged then
  if (batch >= count_ascending<CHECKERS>(params.q_offsets, params.batch)) return;  // its rows may be another's
@    end
  const Block sequence = sequence_at(params, batch);
  const u32 rows = sequence_of(params, sequence).q_length;
@    if layout.overlap then
  await_previous_kernel();
@    end
  if (thread_index() == 0) report(params, BAD_PAGE, batch);
  ROLLED for (int head = 0; head < params.heads; head++)
    ROLLED for (u32 row = thread_index(); row < rows; row += CHECKERS)
      fill_query(params, {${key.ragged and "0, head, int(sequence.q_start + row)" or "batch, head, int(row)"}}, true);
}

@  end
// Every page that the sequence reads or appends to.
DEVICE void check_pages(const Params &params, int batch) {
  constexpr int AT_ONCE = 16;  // loads under way together
  const int cached = cached_length(params, batch);
  const Spans spans = spans_of(params, batch);
  Block block = {batch};
@  if key.ragged then
  block.q_length = spans.queries.length;
@  end
  measure_cache(params, spans, block);
  const int end = block.kv_start + block.kv_length;
  int first = spans.queries.length > 0 ? block.kv_start + first_key_seen(params, block) : end;
  if (spans.keys.length > 0) first = min(first, cached);
  u32 highest = 0;
  if (!mistake_of(block) && first < end) {
    const u64 pages = params.page_table + 4 * batch * params.page_table_stride;
    const u32 last = u32(end - 1) / params.page_size;
    ROLLED for (u32 page = (u32)first / params.page_size + thread_index(); page <= last; page += AT_ONCE * CHECKERS) {
      u32 entries[AT_ONCE];
      UNROLL for (int i = 0; i < AT_ONCE; i++) entries[i] = load_int(pages, min(page + i * CHECKERS, last));
      UNROLL for (u32 entry : entries) highest = max(highest, entry);
    }
  }
  const bool is_bad = cta_any(highest >= params.cache_entries);
  if (thread_index() == 0) global_store_word(has_bad_page(params, batch), is_bad);
@  if layout.may_check_late then
  if (is_bad && params.checks_late) spoil_sequence(params, batch);
@  end
}
@end

KERNEL(CHECKERS, 1) void flasht_check_sequences(ARGUMENT(Params) params) {
@if layout.may_check_late and layout.overlap then
  let_next_kernel_start();
  params.checks_late ? run_beside_previous_kernel() : await_predecessor(params);
@else
  await_predecessor(params);
@end
@if key.paged then
  // Neither the first CTA nor the last starts with these, since they have the counting and the filling to do.
  ROLLED for (u32 batch = (2 * cta_count() - 2 - cta_index()) % cta_count(); batch < params.batch; batch += cta_count())
    check_pages(params, batch);
@end
@if key.ragged then
  check_spans(params);
@elseif layout.plans then
  if (cta_index() == 0 && is_planned(params)) Planner{params, (u32)params.batch}.run();
@end
@if layout.streams_keys then
  if (cta_index() > 0 && is_planned(params) && !shares_plan(params)) prefetch_keys(params);
@end
@if layout.may_check_late and layout.overlap then
  if (cta_index() == 0) await_previous_kernel();  // so that whoever waits for this kernel waits for both
@end
}
