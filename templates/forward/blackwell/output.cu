${include("pipeline/blackwell/tensor_memory.cu")}

// A warp's rows stay in tensor memory, and pass through its registers a piece at a time.
struct Output : Layout {
  u32 address;
  bool has_keys;     // otherwise nothing was written there, and it counts as zeros
  float unit = 1.f;  // what the values have yet to be multiplied by

  static constexpr int WIDTH = 16;
  using Piece = Fragment<WIDTH>;

  template <int COLUMNS> DEVICE Piece load(int first_column) const {
    Piece piece = {};
    if (has_keys) tensor_load_rows<COLUMNS>(address + first_column, piece.at), tensor_await_loads();
    pin(piece.at);
    return piece;
  }

  // Calls visit(first_column, columns, piece).
  template <class Visit> DEVICE void each_piece(Visit visit) const {
    constexpr int REST = BLOCK_COLUMNS % WIDTH;
    ROLLED for (int first = 0; first < BLOCK_COLUMNS - REST; first += WIDTH) visit(first, WIDTH, load<WIDTH>(first));
    if constexpr (REST > 0) visit(BLOCK_COLUMNS - REST, REST, load<8>(BLOCK_COLUMNS - REST));
  }

  DEVICE float product_with_ones(int) const { return ${layout.sum_column and "load<8>(SUM_COLUMN).at[0]" or "0.f"}; }

  DEVICE void scale(float of_values, float of_sum) const {
    const auto put = [&](int first, int columns, Piece piece, float factor) {
      piece.scale(PerRow::all(factor));
      UNROLL for (int i = 0; i < columns; i += 8) tensor_store_rows<8>(address + first + i, piece.at + i);
    };
    each_piece([&](int first, int columns, Piece piece) { put(first, columns, piece, of_values); });
@if layout.sum_column then
    put(SUM_COLUMN, 8, load<8>(SUM_COLUMN), of_sum);
@end
    tensor_await_stores();
  }

  // In float32. Returns a number that is finite unless the row overflowed.
  DEVICE float store_whole(bool exists, u64 to, float factor) const {
    float probe = 0.f;
    each_piece([&](int first, int columns, Piece piece) {
      UNROLL for (int i = 0; i < columns; i += 4) {
        Words four;
        UNROLL for (int j = 0; j < 4; j++)
          four.at[j] = float_to_bits(piece.at[i + j] * factor), probe = fmaf(piece.at[i + j], 0.f, probe);
        global_store_if(exists, to + 4 * (first + i), four);
      }
    });
    return probe;
  }
};

// The two warpgroups' rows leave one after the other.
DEVICE u32 output_staging(Block rows) { return shared_base() + ${layout.at.staging} + (u32)rows.row % 128 * 128; }
