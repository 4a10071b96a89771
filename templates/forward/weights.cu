// ---- From scores to weights: the two halves of a step that every family shares ----

// The scores become weights in float32. The output may meanwhile be busy with the tile before.
template <Step STEP, class... Early>
DEVICE Decay exponentiate(Where at, Features &features, Softmax &softmax, Scores &scores, Early... early) {
  features.modify(at, scores);
  if (STEP != STEADY) make_scale_positive(at.params, scores), mask(at, scores), features.on_edge(at, scores);
  PerRow gain = PerRow::all(1.f);
  features.on_gain(at, gain);
  return softmax.step<STEP>(at.params, scores, gain, early...);
}

// Rounds them for P V, and brings the output to their scale.
template <Step STEP, class Sums>
DEVICE void round_weights(const Params &params, Softmax &softmax, Decay decay, Scores &scores, Weights &weights,
                          Sums &output) {
  output.decay(decay);
  scores.round(weights);
  if (softmax.must_thaw<STEP>(weights)) {
    output.decay({true, softmax.thaw(params, scores)});
    scores.round(weights);
  }
  softmax.add_rounded<STEP>(weights);
}
