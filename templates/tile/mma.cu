// ---- The layout of accumulators that mma.sync and wgmma share ----

// A layout says which of a warp's values each thread holds. A thread's value i lies in row lane_row(row_of(i)), and in
// column lane_column() + column_of(i). Values 2j and 2j + 1 are neighbours in a row.
struct Mma {
  static constexpr int WARP_ROWS = 16;
  static constexpr int ROWS = 2, LANES = 4;  // a thread holds parts of two rows, and four lanes share each

  static DEVICE constexpr int row_of(int i) { return i / 2 % 2; }
  static DEVICE constexpr int column_of(int i) { return i / 4 * 8 + i % 2; }
  static DEVICE constexpr int index_of(int row, int column) { return column / 8 * 4 + 2 * row + column % 2; }
  static DEVICE constexpr int rank_in_row(int i) { return i / 4 * 2 + i % 2; }
  static DEVICE constexpr int row_gap(int row) { return 8 * row; }
  static DEVICE int lane_row(int row) { return lane_index() / 4 + row_gap(row); }
  static DEVICE int lane_column() { return lane_index() % 4 * 2; }

  // Over the lanes that share a row.
  static DEVICE float row_max(float value) {
    value = fmaxf(value, shuffle_xor(value, 1));
    return fmaxf(value, shuffle_xor(value, 2));
  }
  static DEVICE float row_sum(float value) {
    value += shuffle_xor(value, 1);
    return value + shuffle_xor(value, 2);
  }

  // Rounded values go into words, of which each four are the A operand of one MMA.
  static DEVICE constexpr int row_of_word(int word) { return word % 2; }
  static DEVICE u32 pack(const float *values, int word) {
@if layout.operand_format == "e4m3" then
    // This takes the keys in another order than the MMA numbers them, and V is transposed to match.
    const float *x = values + word / 2 * 8 + word % 2 * 2;
    return pack_e4m3(x[0], x[1], x[4], x[5]);
@else
    return pack_pair<FORMAT>(values[2 * word], values[2 * word + 1]);
@end
  }
};
