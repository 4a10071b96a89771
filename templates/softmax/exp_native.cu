struct Exp {
  static DEVICE float of(float x, int) { return fast_exp2(x); }
};
