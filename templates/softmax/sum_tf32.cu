${include("softmax/sum_unrounded.cu")}

// The paper's method: TF32 MMAs add up the tensor cores' share.
struct Sum : UnroundedSum {
  static constexpr bool TAKES_SHARE = true;
  TensorSum shared = {};

  DEVICE void scale(PerRow factor) { UnroundedSum::scale(factor), shared.scale(factor); }
  DEVICE void add_share(const float *x) { shared.add(x); }
  DEVICE float total(int r, float) const { return UnroundedSum::total(r, 0.f) + shared.total(r); }
};
