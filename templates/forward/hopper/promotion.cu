// ---- Bank: an e4m3 wgmma keeps 14 bits of its sums, and cuts off whatever is smaller. So the output's leading bits
// move to shared memory now and then, as bf16, and only the exact remainder stays in the accumulators ----

constexpr int BANK_PERIOD = ${math.max(schedule.bank_keys // schedule.block_n, 1)};  // tiles

// The upper of a pair counts with the lower's bits still on its end, which saves clearing them.
DEVICE float banked_value(u32 pair, bool upper) { return bits_to_float(upper ? pair : pair << 16); }

// It lies in the warp's staging.
template <bool DEPOSIT> DEVICE void visit_bank(const Writer &writer, PerRow factor, bool is_used, Output &output) {
  UNROLL for (int first = 0; first < BLOCK_COLUMNS / 2; first += 8) {
    const u32 address = writer.buffer() + 64 * first + 16 * lane_index();
    Words pairs = is_used ? shared_load(address) : Words{};
    UNROLL for (int j = 0; j < 4; j++) {
      float *x = output.at + first + 2 * j;
      UNROLL for (int i = 0; i < 2; i++) x[i] = fmaf(banked_value(pairs.at[j], i), factor.at[j % 2], x[i]);
      pairs.at[j] = pack_pair<BF16>(x[0], x[1]);
      UNROLL for (int i = 0; DEPOSIT && i < 2; i++) x[i] -= banked_value(pairs.at[j], i);
    }
    if (DEPOSIT) shared_store(address, pairs);
  }
}

DEVICE bool has_banked(const Softmax &softmax) { return softmax.banked.at[0] != 0.f || softmax.banked.at[1] != 0.f; }

// Between two products.
DEVICE void deposit(const Writer &writer, int tile, Softmax &softmax, Output &output) {
@if layout.sum_column then
  // Row sums only ever grow, and would be the first to suffer.
  UNROLL for (int half = 0; half < 2; half++) {
    float &recent = output.at[SUM_COLUMN / 2 + 2 * half];
    softmax.sum.at[half] += recent, recent = 0.f;
  }
@end
  if ((u32)tile % BANK_PERIOD != BANK_PERIOD - 1) return;
  writer.begin(0);
  visit_bank<true>(writer, softmax.banked, has_banked(softmax), output);
  softmax.banked = {{1.f, 1.f}};
}

DEVICE void withdraw(const Writer &writer, const Softmax &softmax, Output &output) {
  if (warp_any(has_banked(softmax))) visit_bank<false>(writer, softmax.banked, true, output);
}
