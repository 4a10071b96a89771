@if key.e4m3 then
// ---- Promotion: an e4m3 wgmma keeps 14 bits of its sums, and cuts off whatever is smaller. So the output's leading
// bits move to shared memory now and then, as bf16, and only the exact remainder stays in the accumulators ----

struct Accumulator : Output {
  static constexpr int PERIOD = ${math.max(schedule.bank_keys // schedule.block_n, 1)};  // tiles
  PerRow promoted_factor = {};  // what the promoted sums must be multiplied by, or 0 while there are none
  PerRow row_sums = {};         // of the tiles before the last

  DEVICE void begin_block() { promoted_factor = row_sums = {}; }

  DEVICE void decay(Decay decay) {
    if (decay.needed) promoted_factor.scale(decay.factor), row_sums.scale(decay.factor), scale(decay.factor);
  }
  DEVICE void scale_values(float factor) { Output::scale_values(factor), promoted_factor.scale(PerRow::all(factor)); }
  DEVICE float product_with_ones(int r) const { return Output::product_with_ones(r) + row_sums.at[r]; }

  DEVICE bool has_promoted() const { 
    return any_row([&](int r) { return promoted_factor.at[r] != 0.f; });
  }

  // The upper of a pair counts with the lower's bits still on its end, which saves clearing them.
  static DEVICE float value_in(u32 pair, bool upper) { return bits_to_float(upper ? pair : pair << 16); }

  // They lie in the warp's staging.
  template <bool PROMOTES> DEVICE void visit_promoted(const Writer &writer, bool are_there) {
    UNROLL for (int first = 0; first < VALUES; first += 8) {
      const u32 address = writer.buffer() + 64 * first + 16 * lane_index();
      Words pairs = are_there ? shared_load(address) : Words{};
      UNROLL for (int j = 0; j < 4; j++) {
        float *x = at + first + 2 * j;
        const float factor = promoted_factor.at[row_of_word(j)];
        UNROLL for (int i = 0; i < 2; i++) x[i] = fmaf(value_in(pairs.at[j], i), factor, x[i]);
        pairs.at[j] = pack_pair<BF16>(x[0], x[1]);
        UNROLL for (int i = 0; PROMOTES && i < 2; i++) x[i] -= value_in(pairs.at[j], i);
      }
      if (PROMOTES) shared_store(address, pairs);
    }
  }

  // Between two products.
  DEVICE void promote(const Writer &writer, int tile) {
@  if layout.sum_column then
    // Row sums only ever grow, and would be the first to suffer.
    UNROLL for (int r = 0; r < ROWS; r++) {
      float &recent = at[index_of(r, SUM_COLUMN)];
      row_sums.at[r] += recent, recent = 0.f;
    }
@  end
    if ((u32)tile % PERIOD != PERIOD - 1) return;
    writer.begin(0);
    visit_promoted<true>(writer, has_promoted());
    promoted_factor = PerRow::all(1.f);
  }

  template <class Rows> DEVICE void add_promoted(const Params &params, Rows rows) {
    const Writer writer = {params, rows()};
    if (warp_any(has_promoted())) visit_promoted<false>(writer, true);
  }
};
@else
// A 16-bit wgmma adds in float32, so no sums need promoting.
struct Accumulator : Output {
  DEVICE void begin_block() {}
  DEVICE void promote(const Writer &, int) {}
  template <class Rows> DEVICE void add_promoted(const Params &, Rows) {}
};
@end
