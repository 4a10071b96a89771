${include("backward/dots.cu")}

// ---- The kernel before: each row's statistics, and zeros wherever the main kernel adds ----

// Past this shift, float32 cannot hold an LSE to the precision of a weight.
constexpr float HUGE_SHIFT = 1024.f;

// Finds 16 rows' top scores and sums anew. It is slow, and only rows with huge scores come here.
DEVICE void renormalize(const Params &params, Block rows, u64 slot) {
  const Sequence sequence = sequence_of(params, rows);
  const RowPair queries = rows_from(params.q, query_place(params, rows), sequence.q_length - rows.row);
  const int end = key_limit(params, sequence, min(rows.row + 16, sequence.q_length) - 1);
  float top[4], sum[4] = {};  // for this lane's four query rows
  UNROLL for (float &value : top) value = -infinity();
  const auto join = [&](int j, float other_top, float other_sum) {
    const float higher = fmaxf(top[j], other_top);
    if (higher == -infinity()) return;
    sum[j] = sum[j] * fast_exp2((top[j] - higher) * params.scale_log2) +
        other_sum * fast_exp2((other_top - higher) * params.scale_log2);
    top[j] = higher;
  };
  Features features;
  ROLLED for (int key = key_start(params, sequence, rows.row) / 16 * 16; key < end; key += 16) {
    const Place keys = key_place(params, rows, kv_head_of(params, rows.head), key);
    Dots scores = dot_rows<HEAD_DIM>(rows_from(params.k, keys, sequence.kv_length - key), queries);
    WarpKeys warp_keys;
    warp_keys.take(params, rows, key);
    const Places at = {params, rows, warp_keys, ${layout.has_tile_lists and "PARTLY_MASKED" or 0}};
    features.modify(at, scores), make_scale_positive(params, scores), mask(at, scores);
    UNROLL for (int i = 0; i < Dots::SIZE; i++) join(Dots::rank_in_row(i), scores.at[i], 1.f);
  }
  UNROLL for (int j = 0; j < 4; j++) {
    if (lane_index() < 4)
      features.extra_logits(params, rows.head, [&](float logit) { join(j, logit / fabsf(params.scale), 1.f); });
    UNROLL for (int lanes = 4; lanes < 32; lanes *= 2) join(j, shuffle_xor(top[j], lanes), shuffle_xor(sum[j], lanes));
    const int row = j / 2 * 8 + Mma::lane_column() + j % 2;
    if (lane_index() >= 4 || !row_exists(params, rows, row) || !(fabsf(top[j]) < infinity())) continue;
    store_float(slot + statistic_offset(TOP, (rows.row + row) % BLOCK_M), 0, top[j]);
    store_float(slot + statistic_offset(SHIFT, (rows.row + row) % BLOCK_M), 0, fast_log2(sum[j]));
  }
}

@if layout.has_gains then
${include("tile/cta_max.cu")}

// |dS| is at most |dO| |V| / 2, and the LSE's gradient. V is not at hand, so its rows count as this long.
constexpr float LONGEST_VALUE = 8192.f;

DEVICE float choose_gain(const Params &params, RowPair d_out, const float (&deltas)[2]) {
  const Dots dots = dot_rows<VALUE_DIM>(d_out, d_out);
  float square = 0.f;  // the largest is on the diagonal
  UNROLL for (float dot : dots.at) square = fmaxf(square, dot);
  const float length = fast_exp2(fast_log2(square) / 2) * weight_gain(params);
  const float delta = fmaxf(fabsf(deltas[0]), fabsf(deltas[1]));
  const float bound = cta_max<SLOT_THREADS / 32>(length * LONGEST_VALUE / 2 + delta);
  return bits_to_float(float_to_bits(fmaxf(fminf(65000.f / bound, 1.f), 0x1p-40f)) & 0x7f800000);
}

@end
// The lane that holds a row's place on the diagonal of dO O^T sees to that row.
DEVICE void write_statistics(const Params &params, Block rows, u64 slot) {
  const Place place = query_place(params, rows);
  const int rows_left = row_count(params, rows) - rows.row, warp = thread_index() / 32;
  const auto of_rows = [&](u64 tensor, float absent) {
    return per_row([&](int half) {
      const int row = Mma::lane_row(half);
      return tensor && row < rows_left ? load_float(tensor, lse_index(params, rows, row)) : absent;
    });
  };
  const PerRow lses = of_rows(params.lse, infinity()), d_lses = of_rows(params.d_lse, 0.f);
  const PerRow dots = rows_left > 0 ? dot_outputs(params, place, rows_left) : PerRow{};
  float share = 0.f, deltas[2] = {};
  bool huge = false;
  UNROLL for (int half = 0; half < 2; half++) {
    if (lane_index() / 8 != lane_index() % 4) continue;
    const float delta = dots.at[half] - d_lses.at[half], lse = lses.at[half];
    const bool keyless = fabsf(lse) == infinity();
    if (!keyless) Features().on_delta(params, rows.head, lse, delta, share);
    huge |= !keyless && fabsf(lse) > HUGE_SHIFT / LOG2_E;
    const u32 row = 16 * warp + Mma::lane_row(half);
    store_float(slot + statistic_offset(SHIFT, row), 0, keyless ? infinity() : lse * LOG2_E);
    store_float(slot + statistic_offset(TOP, row), 0, 0.f);
    deltas[half] = keyless ? 0.f : delta;
  }
@if layout.has_gains then
  const float gain = choose_gain(params, rows_from(params.d_out, place, rows_left), deltas);
  if (thread_index() == 0) store_float(slot + GAIN, 0, gain);
  deltas[0] *= gain, deltas[1] *= gain;
@end
  UNROLL for (int half = 0; half < 2; half++)
    if (lane_index() / 8 == lane_index() % 4)
      store_float(slot + statistic_offset(DELTA, 16 * warp + Mma::lane_row(half)), 0, deltas[half]);
  UNROLL for (int lanes = 1; lanes < 32; lanes *= 2) share += shuffle_xor(share, lanes);
  if (lane_index() == 0) store_float(slot + ROW_SHARES, warp, share);
  warp_sync();
  if (warp_any(huge) && params.scale != 0) renormalize(params, rows, slot);
}

// Its speed is that of the loads under way.
constexpr u32 RESIDENT_THREADS = VALUE_DIM <= 64 ? 768 : VALUE_DIM <= 128 ? 512 : 256;

KERNEL(SLOT_THREADS, RESIDENT_THREADS / SLOT_THREADS) void flasht_prepare(ARGUMENT(Params) params) {
  await_predecessor(params);
@if layout.deal == "ordered" then
  Deal::open(params);
@end
  Block tile;
  if (cta_index() < slot_count(params)) {
    // A row's heads are neighbours in memory, and the first rows end up in L2.
    const u32 index = (cta_index() % params.heads + 1) * slots_per_head(params) - 1 - cta_index() / params.heads;
    const u64 slot = slot_address(params, index);
    const Block block = block_in_slot(params, index);
    write_statistics(params, block.down(thread_index() / 32 * 16), slot);
    for (u32 at = RANKS + 16 * thread_index(); at < SLOT_BYTES; at += 16 * SLOT_THREADS)
      global_store_if(true, slot + at, {});
@if not layout.first_stores then
    query_sums(params, block).clear();
@end
  } else if (find_split_tile(params, cta_index() - slot_count(params), tile)) {
    KeySums(params, tile, tile.row).clear();
  }
  // Another call that waits for one of these counts must learn that it was cleared.
  if (thread_index() == 0) ${key.ragged and "owns_workspace" or "stamp_workspace"}(params);
}
