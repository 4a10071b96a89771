// ---- Rounding: the weights wait for dP rounded, which leaves it their registers ----

DEVICE Operands rounded(const Scores &values) {
  Operands pairs;
  values.round(pairs);
  return pairs;
}

DEVICE Scores widened(const Operands &pairs) {
  Scores values;
  UNROLL for (int i = 0; i < Scores::SIZE; i++) values.at[i] = unpack_pair<FORMAT>(pairs.at[i / 2], i % 2);
  return values;
}

// For dV.
DEVICE Operands rounded_if_kept(Places at, Features &features, Scores weights) {
  UNROLL for (int step = 0; step < WARP_ROWS / 16; step++) features.zero_dropped(at, step, weights);
  return rounded(weights);
}

// For dS. Derivatives can join the weights at once, unless a feature needs dS without them.
DEVICE Operands hold(Scores &weights, Scores &derivatives) {
  UNROLL for (int i = 0; ${not features.have.reads_gradients} && i < Scores::SIZE; i++)
    weights.at[i] *= derivatives.at[i], derivatives.at[i] = 1.f;
  Operands held = rounded(weights);
  pin(held.at);
  return held;
}
