// A sink is one more logit, with no value. Adds it to a row's LSE, and returns the share that the keys keep.
DEVICE float add_sink(float sink, float &lse) {
  const float top = fmaxf(lse, sink);
  if (top == -infinity()) return 0.f;
  const float keys = fast_exp2((lse - top) * LOG2_E), total = keys + fast_exp2((sink - top) * LOG2_E);
  lse = top + fast_log2(total) / LOG2_E;
  return keys * fast_reciprocal(total);
}
