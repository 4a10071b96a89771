${include_all({ "basics.cu", "tile/residual.cu", "merge/merge.cu" })}

// ---- Running merge: joins a result with one in float32, and leaves the join in both ----

struct Shares { float of_new, of_running, lse; };

// A part with no keys counts for nothing, whatever its columns hold.
DEVICE Shares shares_of(const Params &params, u64 row) {
  const float fresh = load_float(params.lse, row), running = load_float(params.running_lse, row);
  if (fabsf(fresh) == infinity()) return {0.f, float(running != -infinity()), running};
  const float lesser = fast_exp2(-fabsf(fresh - running) * LOG2_E), greater = 1.f / (1.f + lesser);
  const float lse = fmaxf(fresh, running) + fast_log2(1.f + lesser) / LOG2_E;
  if (fresh > running) return {greater, lesser * greater, lse};
  return {lesser * greater, greater, lse};
}

DEVICE void join_columns(const Params &params, u64 row, int column) {
  const Place place = place_of(params, row);
  const Shares shares = shares_of(params, row);
  const u64 rounded = row_address(params.out, place, 0) + 2 * column;
  const u64 running = row_address(params.running_out, place, 0) + 4 * column;
  const u64 residual = residual_address(params, place, 0) + column;
  Words pairs = global_load(rounded);
  const u64 dropped = params.out_residual ? global_load_eight(residual) : 0;
  u64 residuals = 0;
  UNROLL for (int half = 0; half < 2; half++) {
    Words sums = global_load(running + 16 * half);
    Four joined;
    UNROLL for (int i = 0; i < 4; i++) {
      const float fresh = with_residual(from_half(pairs.at[2 * half + i / 2] >> i % 2 * 16), dropped >> 32 * half, i);
      joined.at[i] = (shares.of_new == 0.f ? 0.f : shares.of_new * fresh) +
                     (shares.of_running == 0.f ? 0.f : shares.of_running * bits_to_float(sums.at[i]));
      sums.at[i] = float_to_bits(joined.at[i]);
    }
    UNROLL for (int j = 0; j < 2; j++)
      pairs.at[2 * half + j] = pack_pair<FORMAT>(joined.at[2 * j], joined.at[2 * j + 1]);
    residuals |= u64(residuals_of(joined)) << 32 * half;
    global_store_if(true, running + 16 * half, sums);
  }
  global_store_if(true, rounded, pairs);
  global_store_eight_if(params.out_residual, residual, residuals);
}

KERNEL(MERGERS, 1) void ${symbol}(ARGUMENT(Params) params) {
  await_predecessor(params);
  constexpr u32 PIECES = VALUE_DIM / 8;
  const u64 first = u64(cta_index()) * MERGED_ROWS;
  const u32 rows = min(u64(params.batch) * params.heads * params.q_length - first, u64(MERGED_ROWS));
  ROLLED for (u32 i = thread_index(); i < rows * PIECES; i += MERGERS)
    join_columns(params, first + i / PIECES, i % PIECES * 8);
  cta_sync();  // all have read the LSEs
  if (thread_index() >= rows) return;
  const float lse = shares_of(params, first + thread_index()).lse;
  store_float(params.lse, first + thread_index(), lse), store_float(params.running_lse, first + thread_index(), lse);
}
