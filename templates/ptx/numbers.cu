DEVICE float bits_to_float(u32 bits) { return __uint_as_float(bits); }

DEVICE u32 float_to_bits(float value) { return __float_as_uint(value); }
@for _, unary in ipairs({ { "fast_exp2", "ex2.approx.ftz" }, { "fast_log2", "lg2.approx.ftz" },
@                         { "fast_reciprocal", "rcp.approx.ftz" }, { "fast_tanh", "tanh.approx" } }) do

DEVICE float ${unary[1]}(float x) {
  float y;
  asm("${unary[2]}.f32 %0, %1;" : "=f"(y) : "f"(x));
  return y;
}
@end
@for _, bound in ipairs({ "max", "min" }) do

DEVICE float ${bound}_keeping_nan(float a, float b) {
@  if ptx.turing then
  return a != a || b != b ? a + b : f${bound}f(a, b);
@  else
  float y;
  asm("${bound}.NaN.f32 %0, %1, %2;" : "=f"(y) : "f"(a), "f"(b));
  return y;
@  end
}
@end

template <Format FORMAT>
DEVICE u32 pack_pair(float low, float high) {
  u32 pair;
@if ptx.turing then
  asm("{ .reg .b16 l, h; cvt.rn.f16.f32 l, %1; cvt.rn.f16.f32 h, %2; mov.b32 %0, {l, h}; }"
      : "=r"(pair) : "f"(low), "f"(high));
@else
  if (FORMAT == BF16) asm("cvt.rn.bf16x2.f32 %0, %2, %1;" : "=r"(pair) : "f"(low), "f"(high));
  else asm("cvt.rn.f16x2.f32 %0, %2, %1;" : "=r"(pair) : "f"(low), "f"(high));
@end
  return pair;
}

template <Format FORMAT>
DEVICE float unpack_pair(u32 pair, bool upper) {
  float low = __uint_as_float(pair << 16), high = __uint_as_float(pair & 0xffff0000);
  if (FORMAT == FP16)
    asm("{ .reg .b16 l, h; mov.b32 {l, h}, %2; cvt.f32.f16 %0, l; cvt.f32.f16 %1, h; }"
        : "=f"(low), "=f"(high) : "r"(pair));
  return upper ? high : low;
}

// From sm_89. Past 448 it gives 448.
DEVICE u32 pack_e4m3(float a, float b, float c, float d) {
  u32 four;
  asm("{ .reg .b16 l, h; cvt.rn.satfinite.e4m3x2.f32 l, %2, %1; cvt.rn.satfinite.e4m3x2.f32 h, %4, %3;"
      "mov.b32 %0, {l, h}; }" : "=r"(four) : "f"(a), "f"(b), "f"(c), "f"(d));
  return four;
}

// From sm_89. The two lowest bytes.
DEVICE u32 e4m3_to_fp16_pair(u32 bytes) {
  u32 pair;
  asm("cvt.rn.f16x2.e4m3x2 %0, %1;" : "=r"(pair) : "h"((unsigned short)bytes));
  return pair;
}

// Each of the selector's four lowest digits names one of the eight bytes.
DEVICE u32 pick_bytes(u32 low, u32 high, u32 selector) { return __byte_perm(low, high, selector); }

DEVICE u32 fma_fp16_pairs(u32 a, u32 b, u32 c) {
  u32 d;
  asm("fma.rn.f16x2 %0, %1, %2, %3;" : "=r"(d) : "r"(a), "r"(b), "r"(c));
  return d;
}

// Keeps the compiler from moving uses of these registers across an asynchronous instruction's wait.
template <int N>
DEVICE void pin(float (&values)[N]) { UNROLL for (int i = 0; i < N; i++) asm volatile("" : "+f"(values[i])::"memory"); }
template <int N>
DEVICE void pin(u32 (&values)[N]) { UNROLL for (int i = 0; i < N; i++) asm volatile("" : "+r"(values[i])::"memory"); }
DEVICE void pin(u32 &value) { asm volatile("" : "+r"(value)::"memory"); }
