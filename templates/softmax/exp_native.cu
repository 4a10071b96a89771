struct Exp {
  static DEVICE float of(float x, int) { return fast_exp2(x); }
  static DEVICE Pair of(Pair x, int) { return {fast_exp2(x.low), fast_exp2(x.high)}; }
};
