struct Bias : Feature {
  static constexpr int BYTES = ${key.float_bias and 4 or 2};

  static DEVICE u64 row_of(const Tensor &tensor, Block query) {
    return row_address(tensor, {query.batch, query.head, query.row}, 0);
  }
  static DEVICE float load(u64 row, u32 key) {
    return BYTES == 4 ? load_float(row, key) : from_half(global_load_half(row + 2ull * key));
  }

  template <class Tile> DEVICE void on_scores(Places at, Tile &scores, Tile &) const {
    const Params &params = at.params;
    const auto add = [&](int i, float bias) { scores.at[i] = fmaf(scores.at[i], ${gain}, bias); };
    if constexpr (Places::KEYS_ARE_COLUMNS) read_along_rows<Tile>(at, add);
    else UNROLL for (int i = 0; i < Tile::SIZE; i++) add(i, load(row_of(params.bias, at.query(i)), at.key(i)));
  }

  // A thread's neighbouring scores then have neighbouring keys, so one word may hold the bias of both.
  template <class Tile, class Add> static DEVICE void read_along_rows(Places at, Add add) {
    const int keys = sequence_of(at.params, at.rows).kv_length - at.first_key;
    u64 row[Tile::ROWS], any = 0;
    UNROLL for (int r = 0; r < Tile::ROWS; r++)
      any |= row[r] = row_of(at.params.bias, at.query(Tile::index_of(r, 0))) + u64(at.first_key) * BYTES;
    if (keys >= BLOCK_N && !warp_any(any % 4)) {
      UNROLL for (int i = 0; i < Tile::SIZE; i += 2) {
        const u64 from = row[Tile::row_of(i)] + (Tile::lane_column() + Tile::column_of(i)) * BYTES;
        const u32 word = global_load_word(from);
        const float pair[2] = {BYTES == 4 ? bits_to_float(word) : from_half(word),
                               BYTES == 4 ? load_float(from, 1) : from_half(word >> 16)};
        add(i, pair[0]), add(i + 1, pair[1]);
      }
    } else {
      UNROLL for (int i = 0; i < Tile::SIZE; i++)
        add(i, load(row[Tile::row_of(i)], min(Tile::lane_column() + Tile::column_of(i), keys - 1)));
    }
  }
@if key.bias_gradient then

  template <class Tile> DEVICE void on_gradients(Places at, int step, const Tile &gradients, float gain) const {
    UNROLL for (int i = 8 * step; i < 8 * step + 8; i++)
      if (gradients.at[i] != 0.f)
        global_add_float(row_of(at.params.d_bias, at.query(i)) + 4ull * at.key(i), gradients.at[i] * (1 / gain));
  }
@end
};
