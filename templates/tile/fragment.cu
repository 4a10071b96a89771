${include_all({ "tile/mma.cu", layout.by_rows and "tile/one_row.cu" })}

// ---- Fragments: a warp's share of a tile, in registers ----

using Layout = ${layout.by_rows and "OneRow" or "Mma"};  // of this kernel's scores and sums

// A number for each row of which a thread holds a part.
struct PerRow {
  static constexpr int SIZE = Layout::ROWS;
  float at[SIZE];

  static DEVICE PerRow all(float value) {
    PerRow rows;
    UNROLL for (float &one : rows.at) one = value;
    return rows;
  }
  DEVICE void scale(PerRow factor) { UNROLL for (int r = 0; r < SIZE; r++) at[r] *= factor.at[r]; }
};

template <class Value> DEVICE PerRow per_row(Value value) {
  PerRow rows;
  UNROLL for (int r = 0; r < PerRow::SIZE; r++) rows.at[r] = value(r);
  return rows;
}

template <int ROW = 0, class Test> DEVICE bool any_row(Test test) {
  if constexpr (ROW + 1 < PerRow::SIZE) return test(ROW) || any_row<ROW + 1>(test);
  else return test(ROW);
}

template <int COLUMNS, class Held = Layout> struct Fragment : Held {
  static constexpr int SIZE = COLUMNS * Held::ROWS / Held::LANES;
  float at[SIZE];

  // The same values, rounded to the format of the products.
  struct Rounded : Held {
    static constexpr int SIZE = Fragment::SIZE / ${layout.operand_format == "e4m3" and 4 or 2};
    u32 at[SIZE];
  };

  static DEVICE Fragment all(float value) {
    Fragment fragment;
    UNROLL for (float &one : fragment.at) one = value;
    return fragment;
  }

  DEVICE void scale(PerRow factor) { UNROLL for (int i = 0; i < SIZE; i++) at[i] *= factor.at[Held::row_of(i)]; }

  // Of this lane's values alone. Four chains keep the pipeline full.
  DEVICE PerRow lane_maxima() const {
    float chains[4];
    UNROLL for (int i = 0; i < SIZE; i++) chains[i % 4] = i < 4 ? at[i] : fmaxf(chains[i % 4], at[i]);
    PerRow maxima;
    UNROLL for (int i = 0; i < 4; i++) {
      float &maximum = maxima.at[Held::row_of(i)];
      maximum = Held::rank_in_row(i) == 0 ? chains[i] : fmaxf(maximum, chains[i]);
    }
    return maxima;
  }

  DEVICE void round(Rounded &words, int first = 0, int end = Rounded::SIZE) const {
    UNROLL for (int word = first; word < end; word++) words.at[word] = Held::pack(at, word);
  }
};

// What a lane has of one row, in the 16 columns from `column` on. Zeros stand for those past the end.
DEVICE constexpr int index_in_step(int column, int r, int j) { return Mma::index_of(r, column + j / 2 * 8 + j % 2); }

template <class Values> DEVICE Four four_of(const Values &values, int column, int r, float factor = 1.f) {
  Four four = {};
  UNROLL for (int j = 0; j < 4; j++)
    if (index_in_step(column, r, j) < Values::SIZE) four.at[j] = values.at[index_in_step(column, r, j)] * factor;
  return four;
}

// Byte offset of a 16-byte piece in a tile of 128-byte rows, swizzled as TMA and wgmma do it.
DEVICE u32 swizzled(u32 row, u32 piece) { return row * 128 + (piece ^ row % 8) * 16; }
