// The tensor cores add up the rounded weights, as their product with ones. It lies in the output, and decays with it.
struct Sum : AnySum {
  DEVICE float total(int, float from_product) const { return from_product; }
};
