// No arithmetic goes to the tensor cores in TF32.
struct Share {
  int eighths = 0;

  DEVICE bool takes(int) const { return false; }
  static DEVICE void multiply_add(float *, float, PerRow) {}
  template <class Tile> static DEVICE void scale(Tile &tile, Decay decay) { tile.scale(decay.factor); }
};
