// What a row sum can be told. Each kind hides what it needs, and has total(r, from_product).
struct AnySum {
  static constexpr bool TAKES_SHARE = false;

  DEVICE void scale(PerRow) {}
  DEVICE void add_four(const float *) {}
  DEVICE void add_share(const float *) {}
  DEVICE void end_tile() {}
  DEVICE void resume(PerRow) {}  // from another thread's total
  DEVICE void add_rounded(const Weights &) {}
};
