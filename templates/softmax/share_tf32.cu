${include("softmax/tensorized.cu")}

// The paper's method: a share of a tile's 8-column fragments is scaled on the tensor cores.
struct Share {
  int eighths = 0;  // known when compiling

  // The share is spread evenly, so that the two kinds of instruction interleave.
  DEVICE bool takes(int fragment) const { return fragment * eighths % 8 < eighths; }

  static DEVICE void multiply_add(float *x, float factor, PerRow shift) {
    tensor_multiply_add(x, factor, -shift.at[0], -shift.at[1]);
  }

  template <class Tile> static DEVICE void scale(Tile &tile, Decay decay) {
    UNROLL for (int first = 0; first < Tile::SIZE; first += 4) {
      if (Share{decay.eighths}.takes(first / 4)) tensor_multiply_add(tile.at + first, decay.factor.at[0], 0.f, 0.f);
      else UNROLL for (int i = first; i < first + 4; i++) tile.at[i] *= decay.factor.at[Tile::row_of(i)];
    }
  }
};
