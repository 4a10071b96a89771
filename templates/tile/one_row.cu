// ---- The layout of tensor memory: a thread holds one whole row ----

struct OneRow {
  static constexpr int WARP_ROWS = 32;
  static constexpr int ROWS = 1, LANES = 1;

  static DEVICE constexpr int row_of(int) { return 0; }
  static DEVICE constexpr int column_of(int i) { return i; }
  static DEVICE constexpr int index_of(int, int column) { return column; }
  static DEVICE constexpr int rank_in_row(int i) { return i; }
  static DEVICE constexpr int row_gap(int) { return 0; }
  static DEVICE int lane_row(int) { return lane_index(); }
  static DEVICE int lane_column() { return 0; }

  static DEVICE float row_max(float value) { return value; }
  static DEVICE float row_sum(float value) { return value; }

  static DEVICE constexpr int row_of_word(int) { return 0; }
  static DEVICE u32 pack(const float *values, int word) {
@if layout.operand_format == "e4m3" then
    return pack_e4m3(values[4 * word], values[4 * word + 1], values[4 * word + 2], values[4 * word + 3]);
@else
    return pack_pair<FORMAT>(values[2 * word], values[2 * word + 1]);
@end
  }
};

DEVICE Pair both(float value) { return {value, value}; }
