${include("softmax/max.cu", { headroom = "0.f" })}

// Does nothing in steady tiles, and is therefore wrong. `flasht profile` compares with it.
struct Max : AnyMax {
  DEVICE Decay steady(const Params &params, Scores &, Sum &, PerRow &shift) { return shift = shifts(params), Decay{}; }
};
