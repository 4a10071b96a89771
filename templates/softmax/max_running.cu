DEVICE Decay steady_step(const Params &params, Scores &scores) { return exact_step<false, true>(params, scores); }
