// ---- Bounds: the least and the greatest value that a part of a mod takes on a tile. They may be too wide ----

// Floats serve every type. Rounding never reverses an order, so the bounds of floats need no slack.
struct Bounds {
  float low = infinity(), high = -infinity();

  DEVICE void include(float value) { low = min_keeping_nan(low, value), high = max_keeping_nan(high, value); }
  DEVICE bool is_within(float limit) const { return low > -limit && high < limit; }
  DEVICE bool is_known() const { return is_within(infinity()); }
  DEVICE bool is_point() const { return low == high; }

  DEVICE Bounds over_warp() const {
    Bounds all = *this;
    UNROLL for (int lanes = 1; lanes < 32; lanes *= 2)
      all = {min_keeping_nan(all.low, shuffle_xor(all.low, lanes)),
             max_keeping_nan(all.high, shuffle_xor(all.high, lanes))};
    return all;
  }
};

namespace bounds {

DEVICE Bounds unknown() { return {-infinity(), infinity()}; }
DEVICE Bounds point(float value) { return {value, value}; }
DEVICE Bounds either(Bounds a, Bounds b) { return {fminf(a.low, b.low), fmaxf(a.high, b.high)}; }

// A larger integer may have been rounded or have wrapped round, and an unbounded float may be NaN.
DEVICE Bounds of_bool(Bounds a) { return a.is_known() ? a : either(point(0.f), point(1.f)); }
DEVICE Bounds of_int(Bounds a) { return a.is_within(0x1p24f) ? a : unknown(); }
DEVICE Bounds of_long(Bounds a) { return of_int(a); }
DEVICE Bounds of_float(Bounds a) { return a.is_known() ? a : unknown(); }

template <class Operation> DEVICE Bounds at_corners(Bounds a, Bounds b, Operation operation) {
  Bounds all = point(operation(a.low, b.low));
  all.include(operation(a.low, b.high)), all.include(operation(a.high, b.low)), all.include(operation(a.high, b.high));
  return all;
}

// Queries from one head and row to another, by keys.
struct Rectangle {
  Block first, last;
  int first_key, last_key;

  // Of an integer that only rises or only falls along each side.
  template <class Value> DEVICE Bounds over(Value value) const {
    const auto at = [&](Block query) { return either(point(value(query, first_key)), point(value(query, last_key))); };
    return of_int(either(at(first), at(last)));
  }
};

// These take known bounds.
DEVICE Bounds add(Bounds a, Bounds b) { return {a.low + b.low, a.high + b.high}; }
DEVICE Bounds negate(Bounds a) { return {-a.high, -a.low}; }
DEVICE Bounds subtract(Bounds a, Bounds b) { return add(a, negate(b)); }
DEVICE Bounds multiply(Bounds a, Bounds b) { return at_corners(a, b, [](float x, float y) { return x * y; }); }
DEVICE Bounds divide(Bounds a, Bounds b) {
  return b.low > 0 ? at_corners(a, b, [](float x, float y) { return x / y; }) : unknown();
}
DEVICE Bounds quotient(Bounds a, Bounds b) {
  if (b.low <= 0) return unknown();
  return {float(mod::quotient(int(a.low), int(a.low < 0 ? b.low : b.high))),
          float(mod::quotient(int(a.high), int(a.high < 0 ? b.high : b.low)))};
}
DEVICE Bounds remainder(Bounds a, Bounds b) {
  if (b.low <= 0) return unknown();
  const float low = mod::remainder<int>(a.low, b.low), high = low + (a.high - a.low);
  if (b.is_point() && high < b.low) return {low, high};
  return {0.f, b.high - 1};
}
DEVICE Bounds minimum(Bounds a, Bounds b) { return {fminf(a.low, b.low), fminf(a.high, b.high)}; }
DEVICE Bounds maximum(Bounds a, Bounds b) { return {fmaxf(a.low, b.low), fmaxf(a.high, b.high)}; }
DEVICE Bounds absolute(Bounds a) { return maximum(maximum(a, negate(a)), point(0.f)); }
DEVICE Bounds floor(Bounds a) { return {floorf(a.low), floorf(a.high)}; }
DEVICE Bounds sqrt(Bounds a) { return {sqrtf(a.low), sqrtf(a.high)}; }
DEVICE Bounds cast(Bounds a) { return a; }
DEVICE Bounds truncate(Bounds a) { return {truncf(a.low), truncf(a.high)}; }
// A logarithm's last bits may fall as its operand grows.
DEVICE Bounds log(Bounds a) { return {logf(a.low) - 0x1p-12f, logf(a.high) + 0x1p-12f}; }
DEVICE Bounds log2(Bounds a) { return {log2f(a.low) - 0x1p-12f, log2f(a.high) + 0x1p-12f}; }
DEVICE Bounds index(Bounds a, Bounds size) {
  if (a.low < 0) return {0.f, size.high - 1};
  return minimum(a, subtract(size, point(1.f)));
}
DEVICE Bounds less(Bounds a, Bounds b) { return {float(a.high < b.low), float(a.low < b.high)}; }
DEVICE Bounds at_most(Bounds a, Bounds b) { return {float(a.high <= b.low), float(a.low <= b.high)}; }
DEVICE Bounds equal(Bounds a, Bounds b) { return minimum(at_most(a, b), at_most(b, a)); }
DEVICE Bounds where(Bounds test, Bounds a, Bounds b) { return test.low ? a : !test.high ? b : either(a, b); }
DEVICE Bounds bit_and(Bounds a, Bounds b) { return minimum(a, b); }
DEVICE Bounds bit_or(Bounds a, Bounds b) { return maximum(a, b); }
DEVICE Bounds invert(Bounds a) { return {1 - a.high, 1 - a.low}; }

}  // namespace bounds
