// Scales, rounds and writes a warp's 16 rows. Returns a number that is finite unless they overflowed.
template <int COLUMNS, class Writer, class Values>
DEVICE float store_fragment(const Writer &writer, const Values &values, PerRow factor) {
  float probe = 0.f;
  UNROLL for (int first = 0; first < COLUMNS; first += 64) {
    writer.begin(first);
    UNROLL for (int column = first; column < first + 64 && column < COLUMNS; column += 16) {
      Words pairs = {};
      UNROLL for (int j = 0; j < 4 && column + j / 2 * 8 < COLUMNS; j++) {
        const int row = Values::row_of_word(j), i = Values::index_of(row, column + j / 2 * 8);
        const float low = values.at[i] * factor.at[row], high = values.at[i + 1] * factor.at[row];
        pairs.at[j] = pack_pair<FORMAT>(low, high);
        probe = fmaf(low, high, probe);
      }
      writer.put(column, pairs);
    }
    writer.send(first);
  }
  return probe;
}
