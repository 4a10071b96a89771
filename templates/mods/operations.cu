// ---- Mods: what their operations do. None is undefined for any operands ----

namespace mod {

// Integers wrap round.
@for _, pair in ipairs({ { "int", "u32", 31 }, { "i64", "u64", 63 } }) do
@  local signed, unsigned, top_bit = table.unpack(pair)
@  for _, operation in ipairs({ { "add", "+" }, { "subtract", "-" }, { "multiply", "*" } }) do
DEVICE ${signed} ${operation[1]}(${signed} a, ${signed} b) { return ${unsigned}(a) ${operation[2]} b; }
@  end
DEVICE ${signed} shift_left(${signed} a, ${signed} b) { return ${unsigned}(b) > ${top_bit} ? 0 : ${unsigned}(a) << b; }
DEVICE ${signed} shift_right(${signed} a, ${signed} b) { return a >> (${unsigned}(b) > ${top_bit} ? ${top_bit} : b); }
@end
template <class T> DEVICE T negate(T a) { return subtract(T(0), a); }
template <class T> DEVICE T absolute(T a) { return a < 0 ? negate(a) : a; }
template <class T> DEVICE T minimum(T a, T b) { return min(a, b); }
template <class T> DEVICE T maximum(T a, T b) { return max(a, b); }
DEVICE i64 quotient(i64 a, i64 b) { return b == 0 ? 0 : b == -1 ? negate(a) : a / b - (a % b != 0 && (a ^ b) < 0); }
// By the divisor's reciprocal, which a tile's scores share. The product is at most 1 too small.
DEVICE int quotient(int a, int b) {
  const u32 size = max(u32(absolute(b)), 1u), below_zero = -u32(b < 0 ? a > 0 : a < 0);
  const u32 dividend = (b < 0 ? negate(a) : a) ^ below_zero, least = u64(dividend) * (~0u / size) >> 32;
  return b == 0 ? 0 : (least + (dividend - least * size >= size)) ^ below_zero;
}
template <class T> DEVICE T remainder(T a, T b) { return b == 0 ? 0 : subtract(a, multiply(quotient(a, b), b)); }

template <class T> DEVICE T bit_and(T a, T b) { return a & b; }
template <class T> DEVICE T bit_or(T a, T b) { return a | b; }
template <class T> DEVICE T bit_xor(T a, T b) { return a ^ b; }
template <class T> DEVICE T invert(T a) { return ~a; }
DEVICE bool invert(bool a) { return !a; }
template <class T> DEVICE bool less(T a, T b) { return a < b; }
template <class T> DEVICE bool at_most(T a, T b) { return a <= b; }
template <class T> DEVICE bool equal(T a, T b) { return a == b; }
template <class T> DEVICE T where(bool condition, T a, T b) { return condition ? a : b; }

template <class To, class From> DEVICE To cast(From a) { return To(a); }
template <> DEVICE int cast<int, float>(float a) { return int(fminf(fmaxf(a, -0x1p31f), 0x1.fffffep30f)); }
template <> DEVICE i64 cast<i64, float>(float a) { return i64(fminf(fmaxf(a, -0x1p63f), 0x1.fffffep62f)); }

DEVICE float add(float a, float b) { return a + b; }
DEVICE float subtract(float a, float b) { return a - b; }
DEVICE float multiply(float a, float b) { return a * b; }
DEVICE float multiply_unfused(float a, float b) { return fmaf(a, b, 0.f); }
DEVICE float divide(float a, float b) { return a / b; }
DEVICE float reciprocal(float a) { return fast_reciprocal(a); }  // of a score's divisor: `/` would branch in each tile
DEVICE float negate(float a) { return -a; }
DEVICE float minimum(float a, float b) { return min_keeping_nan(a, b); }
DEVICE float maximum(float a, float b) { return max_keeping_nan(a, b); }
DEVICE float power(float a, float b) { return powf(a, b); }
DEVICE float absolute(float a) { return fabsf(a); }
DEVICE float round(float a) { return rintf(a); }
DEVICE float tanh(float a) { return fast_tanh(a); }
DEVICE float sigmoid(float a) { return fast_reciprocal(1.f + fast_exp2(a * -LOG2_E)); }
@for name in ("floor ceil exp exp2 log log2 log1p sqrt sin cos"):gmatch("%S+") do
DEVICE float ${name}(float a) { return ${name}f(a); }
@end

// A negative index counts from the end, and one that is still out of range takes the nearest element.
template <class T> DEVICE int index(T a, int size) { return min(max(a < 0 ? a + size : a, T(0)), T(size - 1)); }
DEVICE bool load_bool(u64 table, u32 at) { return global_load_byte(table + at); }
DEVICE int load_int32(u64 table, u32 at) { return load_int(table, at); }
DEVICE i64 load_int64(u64 table, u32 at) { return global_load_eight(table + 8ull * at); }
DEVICE float load_float16(u64 table, u32 at) { return unpack_pair<FP16>(global_load_half(table + 2ull * at), false); }
DEVICE float load_bfloat16(u64 table, u32 at) { return unpack_pair<BF16>(global_load_half(table + 2ull * at), false); }
DEVICE float load_float32(u64 table, u32 at) { return load_float(table, at); }

DEVICE int of_lane(int a, u32 lane) { return from_lane(a, lane); }
DEVICE float of_lane(float a, u32 lane) { return bits_to_float(from_lane(float_to_bits(a), lane)); }
DEVICE i64 of_lane(i64 a, u32 lane) { return from_lane(a, lane) | u64(from_lane(a >> 32, lane)) << 32; }

// A score is their product. A constant factor can join the gain.
struct Input { float raw, gain; };

// q_idx - kv_idx, and position - kv_idx.
struct Gaps { float of_index, of_position; };

// Rows and keys may lie past the sequence's end. Their scores count for nothing.
@if key.pass == "forward" then
template <class Tile, class At> DEVICE Block query_of(const At &at, int i) { return at.query(i); }
template <class Tile, class At> DEVICE int key_of(const At &at, int i) {
  return at.first_key + Tile::lane_column() + Tile::column_of(i);
}
@else
template <class Tile, class At> DEVICE Block query_of(const At &at, int i) {
  return at.rows.down(Tile::lane_column() + Tile::column_of(i));
}
template <class Tile, class At> DEVICE int key_of(const At &at, int i) { return at.lane_key(Tile::row_of(i)); }
@end

// Calls use(i, block, row, key) for each of a thread's scores, and computes each of those parts once.
template <class Parts, class Tile, class At, class Use> DEVICE void each_place(const At &at, Use use) {
  const auto block = Parts::of_block(at.params, at.rows);
  const auto row = [&](int i) { return Parts::of_row(at.params, block, query_of<Tile>(at, i)); };
  const auto key = [&](int i) { return Parts::of_key(at.params, block, key_of<Tile>(at, i)); };
@local held, passing, row_and_key = "row", "key", "held[r], passing"
@if key.pass == "backward" then held, passing, row_and_key = "key", "row", "passing, held[r]" end
  decltype(${held}(0)) held[Tile::ROWS];
  UNROLL for (int r = 0; r < Tile::ROWS; r++) held[r] = ${held}(Tile::index_of(r, 0));
  UNROLL for (int first = 0; first < Tile::SIZE; first++) {
    if (Tile::row_of(first) > 0) continue;
    const auto passing = ${passing}(first);
    UNROLL for (int r = 0; r < Tile::ROWS; r++)
      use(Tile::index_of(r, Tile::column_of(first)), block, ${row_and_key});
  }
}

}  // namespace mod
