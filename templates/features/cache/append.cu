// ---- Append: writes new keys and values into the cache, and rotates keys and queries. A warp takes one row ----

DEVICE int rotary_position(const Params &params, int batch, int token) {
  return params.rotary_dim ? load_int(params.rotary_lengths, batch) + token : 0;
}

DEVICE float rotary_value(const Params &params, u64 table, int position, int pair) {
  const i64 index = i64(position) * (params.rotary_dim / 2) + pair;
  return params.rotary_is_float ? load_float(table, index) : from_half(global_load_half(table + 2 * index));
}

DEVICE float rotated_column(const Params &params, u64 row, int column, int position) {
  const int pairs = params.rotary_dim / 2, gap = params.rotary_interleaved ? 1 : pairs;
  const bool second = params.rotary_interleaved ? column % 2 : column >= pairs;
  const int pair = params.rotary_interleaved ? column / 2 : column - second * pairs;
  const float own = from_half(global_load_half(row + 2 * column));
  const float other = from_half(global_load_half(row + 2 * (second ? column - gap : column + gap)));
  return fmaf(own, rotary_value(params, params.rotary_cos, position, pair),
              (second ? other : -other) * rotary_value(params, params.rotary_sin, position, pair));
}

DEVICE void copy_row(const Params &params, u64 to, u64 from, int columns, int rotated_columns, int position) {
  ROLLED for (int column = 2 * lane_index(); column < columns; column += 64)
    global_store_word(to + 2 * column, column >= rotated_columns
                                           ? global_load_word(from + 2 * column)
                                           : pack_pair<FORMAT>(rotated_column(params, from, column, position),
                                                               rotated_column(params, from, column + 1, position)));
}

@if key.e4m3_kv then
DEVICE void quantize_row(const Params &params, u64 to, u64 from, int columns, int rotated_columns, int position,
                         float descale) {
  ROLLED for (int first = 4 * lane_index(); first < columns; first += 128) {
    float four[4];
    UNROLL for (int i = 0; i < 4; i++)
      four[i] = (first + i < rotated_columns ? rotated_column(params, from, first + i, position)
                                            : from_half(global_load_half(from + 2 * (first + i)))) / descale;
    global_store_word(to + first, narrow(four));
  }
}

@end
// `token` counts through the whole batch.
DEVICE void append_key(const Params &params, int batch, u64 token, int head) {
  const Place from = {params.kv_offsets ? 0 : batch, head, int(token % params.new_length)};
  const Span span = spans_of(params, batch).keys;
  const Block block = sequence_at(params, batch);
  const int slot = cached_length(params, batch) + from.row - span.start;
  if (!span.holds(from.row)) return;
  if (mistake_of(block)) return report(params, mistake_of(block), batch);
  const Place to = checked(params, slot_place(params, block.${key.paged and "batch" or "cache_row"}, head, slot));
  if (to.batch < 0) return;
@for _, part in ipairs({
@  { "k", "HEAD_DIM", "params.rotary_dim, rotary_position(params, batch, from.row - span.start)" },
@  not key.latent and { "v", "VALUE_DIM", "0, 0" } or nil,
@}) do
@  local name, columns, turn = table.unpack(part)
@  if key.e4m3_kv then
  quantize_row(params, row_address(params.${name}, to, 0), row_address(params.new_${name}, from, 0), ${columns},
               ${turn},
               load_descale(params.${name}_descale, batch, head, 0, max(slot - block.kv_start, 0)));
@  else
  copy_row(params, row_address(params.${name}, to, 0), row_address(params.new_${name}, from, 0),
           ${columns}${key.e4m3 and " / 2" or ""}, ${turn});
@  end
@end
}

DEVICE void append_token(const Params &params, bool offsets_ascend, u64 token, int head) {
  u32 batch = 0, end = sequence_count(params);
  if (offsets_ascend) {
    batch = params.kv_offsets ? search(params.kv_offsets, params.batch, token) : token / params.new_length;
    end = min(end, batch + 1);
  }
  ROLLED for (; batch < end; batch++) append_key(params, batch, token, head);
}

DEVICE void rotate_query(const Params &params, u64 token, int head) {
@if key.ragged then
  Block query = sequence_at(params, search(params.q_offsets, sequence_count(params), token));
  query.head = head, query.row = token - query.q_start;
  if (query.row < 0 || query.row >= query.q_length) return;
@else
  Block query = sequence_at(params, token / params.q_length);
  query.head = head, query.row = token % params.q_length;
@end
  if (mistake_of(query)) return;
  const Place place = query_place(params, query);
  copy_row(params, row_address(params.q, place, 0), row_address(params.unrotated_q, place, 0), HEAD_DIM,
           params.rotary_dim, rotary_position(params, query.batch, ROTATES_EACH_QUERY ? query.row : 0));
}

KERNEL(${layout.helper_threads}, 1) void flasht_append(ARGUMENT(Params) params) {
  await_predecessor(params);
  constexpr u32 WARPS = ${layout.helper_threads // 32};
  const bool ascend =
      !params.kv_offsets || count_ascending<32 * WARPS>(params.kv_offsets, params.batch) == params.batch;
  const u64 keys = u64(params.kv_offsets ? 1 : params.batch) * params.new_length * params.kv_heads;
  const u64 queries =
      params.rotary_dim ? ${key.ragged and "1ull" or "u64(params.batch)"} * params.q_length * params.heads : 0;
  ROLLED for (u64 i = thread_index() / 32 * cta_count() + cta_index(); i < keys + queries; i += cta_count() * WARPS) {
    if (i < keys) append_token(params, ascend, i / params.kv_heads, i % params.kv_heads);
    else rotate_query(params, (i - keys) / params.heads, (i - keys) % params.heads);
  }
}
