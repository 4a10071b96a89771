// FlashT attention, forward: bf16, head dimension 128, value dimension 128.
// Generated; edit the templates instead. Compile as C++17 for sm_80.
// family=ampere block_m=128 block_n=48 warp_rows=32 ctas=2 stages=2
// q_registers=0 max=surrogate row_sum=tf32 exp2_poly=0 tensor_share=2 split=horizontal
// mma_k=16 copies=async l2_mib=16 decode=off

using u32 = unsigned;
using u64 = unsigned long long;
using i64 = long long;

struct alignas(128) TensorMap { u64 opaque[16]; };
struct StripMaps { TensorMap eight_rows, one_row; };
struct Tensor { u64 address; i64 batch_stride, row_stride, head_stride; };  // strides in bytes
struct Addresses { u64 at[16]; };
struct Table { u64 address; int sizes[4]; };
struct ModValues { Table tables[6]; int integers[24]; float floats[12]; };
struct TableAddresses { u64 at[6]; };
struct Words { u32 at[4]; };
struct Pair { float low, high; };
enum Format { FP16, BF16, E4M3 };
enum Major { K_MAJOR, N_MAJOR };  // which way an MMA's B operand is contiguous
struct MMajor { u64 descriptor; };  // an A operand whose rows are contiguous

struct Params {
  TensorMap q_map;
  TensorMap k_map;
  TensorMap v_map;
  TensorMap out_map;
  Tensor q;
  Tensor k;
  Tensor v;
  Tensor out;
  u64 lse;  // float [batch, heads, q_length], or 0
  u64 workspace;
  int batch;
  int heads;
  int kv_heads;
  int q_length;
  int kv_length;
  int diagonal;  // a causal mask keeps key <= row + diagonal
  float scale;  // on the scores that reach the softmax
  float scale_log2;  // |scale| x log2(e), never 0 or infinite
  int position;  // row + position is a row's own place among the keys
  int lower_diagonal;  // a window keeps key >= row + lower_diagonal
  int chunk;
  float softcap_gain;  // on a score, before tanh
  float bias_gain;  // on a score, before ALiBi or a bias
  u64 alibi_slopes;  // float [batch, heads]
  i64 alibi_batch_stride;  // in floats
  u64 sinks;  // float [heads]
  u64 q_offsets;  // for a ragged batch, whose q_length and kv_length are totals: int [batch + 1]
  u64 kv_offsets;
  u64 q_used;  // int [batch], or 0
  u64 kv_used;
  int window_left;  // these three stand in for position and the diagonals there
  int window_right;
  int bottom_right;
  int group_size;  // heads / kv_heads
  int splits;  // of the keys, or the parts of a tile or of a merge
  int dropout_threshold;  // a weight is kept if its 16 random bits are at least this
  float dropout_gain;
  u64 dropout_seed;  // the number itself
  u64 dropout_offset;
  u64 dropout_seed_address;  // or 0; takes the seed's place
  u64 dropout_offset_address;  // or 0; adds to the offset
  u64 partial_out;  // float [rows as in lse, splits, value_dim]
  u64 partial_lse;  // float [rows as in lse, splits, 2]: a top score, and log2 of the sum
  Tensor bias;  // its columns are keys, as are the masks'
  Tensor mask;
  Tensor block_mask;
  int block_mask_rows;  // that one element covers
  int block_mask_keys;
  int longest_q;  // the rows and keys that those three cover
  int longest_kv;
  u64 tile_lists;  // int [list_batch, list_heads, blocks, 2 + tiles]
  int list_batch;  // 1 where all share a list
  int list_heads;
  u64 cache_lengths;  // int [batch], or 0; for a cache, kv_length is the capacity
  u64 cache_rows;  // int [batch], or 0
  u64 cache_leftpad;  // int [batch], or 0
  u64 page_table;
  i64 page_table_stride;  // in ints
  int page_size;
  int cache_entries;  // the size of K's and V's batch axis
  int piece_rows;  // the box of a cache's tensor maps, which never straddles a page
  int k_entry_steps;  // K's batch stride, in steps of its map's last axis
  int k_row_steps;
  int v_entry_steps;
  int v_row_steps;
  int new_length;  // rows of new_k, which kv_offsets divides if it is set
  Tensor new_k;
  Tensor new_v;
  Tensor unrotated_q;  // q is then its rotated copy
  u64 rotary_cos;
  u64 rotary_sin;
  u64 rotary_lengths;  // int [batch]: the first new key's position
  int rotary_dim;  // or 0
  int rotary_length;
  int rotary_interleaved;
  int rotary_is_float;
  Addresses merged_outs;
  Addresses merged_lses;
  Tensor d_out;
  Tensor d_q;
  Tensor d_k;
  Tensor d_v;
  Tensor d_bias;  // float, and added to
  u64 d_lse;  // laid out as lse, or 0
  u64 d_sinks;  // float [heads], or 0
  u64 query_slots;  // what the backward pass keeps for each block of rows
  float gradient_scale;  // the caller's scale
  TensorMap d_out_map;
  Tensor q_descale;  // float; a row stands for 128, and an address of 0 for ones
  Tensor k_descale;
  Tensor v_descale;
  Tensor unquantized_q;  // q, k, v and the descales are then in the workspace
  Tensor unquantized_k;
  Tensor unquantized_v;
  u64 transposed_v;  // or 0; v_map is then of this copy, which a kernel before fills
  TensorMap untransposed_v_map;
  u64 call;  // an odd number that tells this call from others, or 0 if it has no workspace
  u64 mistakes;  // u32 for each kind, in host memory: 1 + the sequence that made it
  int is_first_launch;
  u64 key_centers;  // [batch, kv_heads, head_dim]: what the quantizer takes out of each key
  u64 score_offsets;  // float, laid out as lse: what that takes out of a row's scores
  u64 query_sums;  // dQ, in float32
  u64 key_sums;  // dK and dV of the split tiles, likewise
  int split_heads;  // the last KV heads of a dense batch, whose tiles have `splits` parts
  int part_visits;  // a ragged sequence is split if its tiles have more
  u64 out_residual;  // signed bytes, dense in the shape of out, or 0
};

// ==== PTX layer ====

#define DEVICE __device__ __forceinline__
#define KERNEL(threads, ctas) extern "C" __global__ __launch_bounds__(threads, ctas)
#define ARGUMENT(Type) const __grid_constant__ Type
#define UNROLL _Pragma("unroll")
#define ROLLED _Pragma("unroll 1")

DEVICE u32 thread_index() { return threadIdx.x; }

DEVICE u32 lane_index() { return threadIdx.x % 32; }

DEVICE u32 cta_index() { return blockIdx.x; }

// Lane 0's value. It also tells the compiler that the result may live in a uniform register.
DEVICE int warp_uniform(int value) { return __shfl_sync(~0u, value, 0); }

DEVICE float shuffle_xor(float value, int lanes) { return __shfl_xor_sync(~0u, value, lanes); }

DEVICE bool warp_any(bool vote) { return __any_sync(~0u, vote); }

DEVICE void warp_sync() { __syncwarp(); }

DEVICE bool cta_any(bool vote) { return __syncthreads_or(vote); }

DEVICE void barrier_sync(u32 id, u32 threads) { asm volatile("bar.sync %0, %1;" ::"r"(id), "r"(threads) : "memory"); }

DEVICE u32 shared_base() {
  extern __shared__ __align__(1024) unsigned char shared[];
  return (u32)__cvta_generic_to_shared(shared);
}

DEVICE void shared_store_word(u32 address, u32 word) {
  asm volatile("st.shared.u32 [%0], %1;" ::"r"(address), "r"(word) : "memory");
}

DEVICE Words shared_load(u32 address) {
  Words words;
  asm volatile("ld.shared.v4.u32 {%0, %1, %2, %3}, [%4];"
               : "=r"(words.at[0]), "=r"(words.at[1]), "=r"(words.at[2]), "=r"(words.at[3])
               : "r"(address) : "memory");
  return words;
}

// Four 8 x 8 matrices; lane i gives the address of row i % 8 of matrix i / 8.
DEVICE Words load_matrices(u32 address) {
  Words words;
  asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0, %1, %2, %3}, [%4];"
               : "=r"(words.at[0]), "=r"(words.at[1]), "=r"(words.at[2]), "=r"(words.at[3])
               : "r"(address) : "memory");
  return words;
}

// Four 8 x 8 matrices; lane i gives the address of row i % 8 of matrix i / 8.
DEVICE Words load_transposed_matrices(u32 address) {
  Words words;
  asm volatile("ldmatrix.sync.aligned.m8n8.x4.trans.shared.b16 {%0, %1, %2, %3}, [%4];"
               : "=r"(words.at[0]), "=r"(words.at[1]), "=r"(words.at[2]), "=r"(words.at[3])
               : "r"(address) : "memory");
  return words;
}

DEVICE u32 global_load_word(u64 address) {
  u32 word;
  asm volatile("ld.global.u32 %0, [%1];" : "=r"(word) : "l"(address) : "memory");
  return word;
}

DEVICE void global_store_word(u64 address, u32 word) {
  asm volatile("st.global.u32 [%0], %1;" ::"l"(address), "r"(word) : "memory");
}

// Predicated, because a branch around each store would keep them from overlapping.
DEVICE void global_store_if(bool wanted, u64 address, Words words) {
  asm volatile("{ .reg .pred p; setp.ne.u32 p, %5, 0; @p st.global.v4.u32 [%4], {%0, %1, %2, %3}; }"
               ::"r"(words.at[0]), "r"(words.at[1]), "r"(words.at[2]), "r"(words.at[3]),
                 "l"(address), "r"((u32)wanted) : "memory");
}

DEVICE void global_store_eight_if(bool wanted, u64 address, u64 bytes) {
  asm volatile("{ .reg .pred p; setp.ne.u32 p, %2, 0; @p st.global.u64 [%0], %1; }"
               ::"l"(address), "l"(bytes), "r"((u32)wanted) : "memory");
}

// Past this SM's cache, for a word that others may change meanwhile.
DEVICE u32 global_load_latest(u64 address) {
  u32 word;
  asm volatile("ld.relaxed.gpu.global.u32 %0, [%1];" : "=r"(word) : "l"(address) : "memory");
  return word;
}

DEVICE float bits_to_float(u32 bits) { return __uint_as_float(bits); }

DEVICE u32 float_to_bits(float value) { return __float_as_uint(value); }

DEVICE float fast_exp2(float x) {
  float y;
  asm("ex2.approx.ftz.f32 %0, %1;" : "=f"(y) : "f"(x));
  return y;
}

DEVICE float fast_log2(float x) {
  float y;
  asm("lg2.approx.ftz.f32 %0, %1;" : "=f"(y) : "f"(x));
  return y;
}

DEVICE float fast_reciprocal(float x) {
  float y;
  asm("rcp.approx.ftz.f32 %0, %1;" : "=f"(y) : "f"(x));
  return y;
}

template <Format FORMAT>
DEVICE u32 pack_pair(float low, float high) {
  u32 pair;
  if (FORMAT == BF16) asm("cvt.rn.bf16x2.f32 %0, %2, %1;" : "=r"(pair) : "f"(low), "f"(high));
  else asm("cvt.rn.f16x2.f32 %0, %2, %1;" : "=r"(pair) : "f"(low), "f"(high));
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

// Each of the selector's four lowest digits names one of the eight bytes.
DEVICE u32 pick_bytes(u32 low, u32 high, u32 selector) { return __byte_perm(low, high, selector); }

// Keeps the compiler from moving uses of these registers across an asynchronous instruction's wait.
template <int N>
DEVICE void pin(float (&values)[N]) { UNROLL for (int i = 0; i < N; i++) asm volatile("" : "+f"(values[i])::"memory"); }
template <int N>
DEVICE void pin(u32 (&values)[N]) { UNROLL for (int i = 0; i < N; i++) asm volatile("" : "+r"(values[i])::"memory"); }
DEVICE void pin(u32 &value) { asm volatile("" : "+r"(value)::"memory"); }

// 16 bytes. Where they do not exist, it reads nothing and writes zeros.
DEVICE void copy_async(u32 to, u64 from, bool exists) {
  asm volatile("cp.async.cg.shared.global.L2::128B [%0], [%1], 16, %2;"
               ::"r"(to), "l"(from), "r"(exists ? 16 : 0) : "memory");
}

// This thread's own.
DEVICE void await_copies() { asm volatile("cp.async.wait_all;" ::: "memory"); }

// d += a b, 16 x 8 x 16.
template <Format FORMAT>
DEVICE void mma(float *d, const u32 *a, u32 b0, u32 b1) {
  if constexpr (FORMAT == BF16)
    asm("mma.sync.aligned.m16n8k16.row.col.f32.bf16.bf16.f32 {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};"
        : "+f"(d[0]), "+f"(d[1]), "+f"(d[2]), "+f"(d[3]) : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b0), "r"(b1));
  else
    asm("mma.sync.aligned.m16n8k16.row.col.f32.f16.f16.f32 {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};"
        : "+f"(d[0]), "+f"(d[1]), "+f"(d[2]), "+f"(d[3]) : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b0), "r"(b1));
}

// d += a b, 16 x 8 x 8. The low 13 bits of a and b are ignored.
DEVICE void mma_tf32(float *d, const float *a, float b0, float b1) {
  asm("mma.sync.aligned.m16n8k8.row.col.f32.tf32.tf32.f32 {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};"
      : "+f"(d[0]), "+f"(d[1]), "+f"(d[2]), "+f"(d[3])
      : "r"(__float_as_uint(a[0])), "r"(__float_as_uint(a[1])),
        "r"(__float_as_uint(a[2])), "r"(__float_as_uint(a[3])),
        "r"(__float_as_uint(b0)), "r"(__float_as_uint(b1)));
}

// ==== End of PTX layer ====

constexpr Format FORMAT = BF16;
[[maybe_unused]] constexpr int HEAD_DIM = 128, VALUE_DIM = 128;
[[maybe_unused]] constexpr float LOG2_E = 1.44269504f;

DEVICE float infinity() { return bits_to_float(0x7f800000); }
DEVICE float not_a_number() { return bits_to_float(0x7fffffff); }
DEVICE float from_half(u32 bits) { return unpack_pair<FORMAT>(bits, false); }
DEVICE int load_int(u64 array, i64 index) { return global_load_word(array + 4 * index); }
DEVICE float load_float(u64 array, i64 index) { return bits_to_float(global_load_word(array + 4 * index)); }
DEVICE void store_float(u64 array, i64 index, float value) {
  global_store_word(array + 4 * index, float_to_bits(value));
}

struct Four { float at[4]; };

// Indices into a Tensor, and coordinates for its tensor map.
struct Place { int batch, head, row; };

// A place, and how many rows of its sequence are left from there on.
struct Run : Place {
  int left;

  DEVICE Run down(int rows) const { return {{batch, head, row + rows}, left - rows}; }
};

DEVICE u64 row_address(const Tensor &tensor, Place place, int down) {
  return tensor.address + place.batch * tensor.batch_stride + place.head * tensor.head_stride +
         (place.row + down) * tensor.row_stride;
}

// ---- Mistakes that only the device can see. They are reported through host memory, and give NaN ----

enum Mistake : int {
  NO_MISTAKE,
  BAD_OFFSETS, BAD_SEQUSED, LONGER_THAN_MASK, BAD_CACHE_LENGTH, CACHE_FULL,
  BAD_LEFTPAD, BAD_BATCH_INDEX, BAD_PAGE, BAD_ROTARY_POSITION, SHARED_WORKSPACE,
  STALE_PLAN,
};

DEVICE void report(const Params &params, int mistake, u32 sequence) {
  global_store_word(params.mistakes + 4 * mistake, sequence + 1);
}

// Each CTA of a call's first launch stamps the workspace with the call's number. Later, any other stamp shows that a
// second call is using it.
DEVICE u64 stamp_address(const Params &params) { return params.workspace + 8; }

DEVICE void stamp_workspace(const Params &params) {
  if (params.call && params.is_first_launch) global_store_word(stamp_address(params), params.call);
}

// It wipes the other call's stamp, whose data is no better.
DEVICE void give_up_workspace(const Params &params) {
  global_store_word(stamp_address(params), 0);
  report(params, SHARED_WORKSPACE, 0);
}

DEVICE bool owns_workspace(const Params &params) {
  const bool owns = !params.call || global_load_latest(stamp_address(params)) == (u32)params.call;
  if (!owns) give_up_workspace(params);
  return owns;
}

// A small kernel's first call. It touches no global memory before.
DEVICE void await_predecessor(const Params &params) {
  if (thread_index() == 0) stamp_workspace(params);
}

// ---- The layout of accumulators that mma.sync and wgmma share ----

// A layout says which of a warp's values each thread holds. A thread's value i lies in row lane_row(row_of(i)), and in
// column lane_column() + column_of(i). Values 2j and 2j + 1 are neighbours in a row.
struct Mma {
  static constexpr int WARP_ROWS = 16;
  static constexpr int ROWS = 2, LANES = 4;  // a thread holds parts of two rows, and four lanes share each

  static DEVICE constexpr int row_of(int i) { return i / 2 % 2; }
  static DEVICE constexpr int column_of(int i) { return i / 4 * 8 + i % 2; }
  static DEVICE constexpr int index_of(int row, int column) { return column / 8 * 4 + 2 * row + column % 2; }
  static DEVICE constexpr int rank_in_row(int i) { return i / 4 * 2 + i % 2; }
  static DEVICE constexpr int row_gap(int row) { return 8 * row; }
  static DEVICE int lane_row(int row) { return lane_index() / 4 + row_gap(row); }
  static DEVICE int lane_column() { return lane_index() % 4 * 2; }

  // Over the lanes that share a row.
  static DEVICE float row_max(float value) {
    value = fmaxf(value, shuffle_xor(value, 1));
    return fmaxf(value, shuffle_xor(value, 2));
  }
  static DEVICE float row_sum(float value) {
    value += shuffle_xor(value, 1);
    return value + shuffle_xor(value, 2);
  }

  // Rounded values go into words, of which each four are the A operand of one MMA.
  static DEVICE constexpr int row_of_word(int word) { return word % 2; }
  static DEVICE u32 pack(const float *values, int word) {
    return pack_pair<FORMAT>(values[2 * word], values[2 * word + 1]);
  }
};

// ---- Fragments: a warp's share of a tile, in registers ----

using Layout = Mma;  // of this kernel's scores and sums

// A number for each row of which a thread holds a part.
struct PerRow {
  static constexpr int SIZE = Layout::ROWS;
  float at[SIZE];

  static DEVICE PerRow all(float value) {
    PerRow rows;
    UNROLL for (float &one : rows.at) one = value;
    return rows;
  }
  DEVICE void scale(PerRow factor) { UNROLL for (int r = 0; r < SIZE; r++) at[r] *= factor.at[r]; }
};

template <class Value> DEVICE PerRow per_row(Value value) {
  PerRow rows;
  UNROLL for (int r = 0; r < PerRow::SIZE; r++) rows.at[r] = value(r);
  return rows;
}

template <int ROW = 0, class Test> DEVICE bool any_row(Test test) {
  if constexpr (ROW + 1 < PerRow::SIZE) return test(ROW) || any_row<ROW + 1>(test);
  else return test(ROW);
}

template <int COLUMNS, class Held = Layout> struct Fragment : Held {
  static constexpr int SIZE = COLUMNS * Held::ROWS / Held::LANES;
  float at[SIZE];

  // The same values, rounded to the format of the products.
  struct Rounded : Held {
    static constexpr int SIZE = Fragment::SIZE / 2;
    u32 at[SIZE];
  };

  static DEVICE Fragment all(float value) {
    Fragment fragment;
    UNROLL for (float &one : fragment.at) one = value;
    return fragment;
  }

  DEVICE void scale(PerRow factor) { UNROLL for (int i = 0; i < SIZE; i++) at[i] *= factor.at[Held::row_of(i)]; }

  // Of this lane's values alone. Four chains keep the pipeline full.
  DEVICE PerRow lane_maxima() const {
    float chains[4];
    UNROLL for (int i = 0; i < SIZE; i++) chains[i % 4] = i < 4 ? at[i] : fmaxf(chains[i % 4], at[i]);
    PerRow maxima;
    UNROLL for (int i = 0; i < 4; i++) {
      float &maximum = maxima.at[Held::row_of(i)];
      maximum = Held::rank_in_row(i) == 0 ? chains[i] : fmaxf(maximum, chains[i]);
    }
    return maxima;
  }

  DEVICE void round(Rounded &words, int first = 0, int end = Rounded::SIZE) const {
    UNROLL for (int word = first; word < end; word++) words.at[word] = Held::pack(at, word);
  }
};

// What a lane has of one row, in the 16 columns from `column` on. Zeros stand for those past the end.
DEVICE constexpr int index_in_step(int column, int r, int j) { return Mma::index_of(r, column + j / 2 * 8 + j % 2); }

template <class Values> DEVICE Four four_of(const Values &values, int column, int r, float factor = 1.f) {
  Four four = {};
  UNROLL for (int j = 0; j < 4; j++)
    if (index_in_step(column, r, j) < Values::SIZE) four.at[j] = values.at[index_in_step(column, r, j)] * factor;
  return four;
}

// Byte offset of a 16-byte piece in a tile of 128-byte rows, swizzled as TMA and wgmma do it.
DEVICE u32 swizzled(u32 row, u32 piece) { return row * 128 + (piece ^ row % 8) * 16; }

// ---- Staging: a warp's 16 rows go through shared memory, so that they leave in whole cache lines ----

// Sixteen columns, as the pairs of an MMA fragment, into 16 swizzled rows.
DEVICE void stage_pairs(u32 buffer, int column, Words pairs) {
  UNROLL for (int j = 0; j < 4; j++)
    shared_store_word(buffer + swizzled(Mma::lane_row(j % 2), column % 64 / 8 + j / 2) + 2 * Mma::lane_column(),
                      pairs.at[j]);
}

// Scales, rounds and writes a warp's 16 rows. Returns a number that is finite unless they overflowed.
template <int COLUMNS, class Writer, class Values>
DEVICE float store_fragment(const Writer &writer, const Values &values, PerRow factor) {
  float probe = 0.f;
  UNROLL for (int first = 0; first < COLUMNS; first += 64) {
    writer.begin(first);
    UNROLL for (int column = first; column < first + 64 && column < COLUMNS; column += 16) {
      Words pairs = {};
      UNROLL for (int j = 0; j < 4 && column + j / 2 * 8 < COLUMNS; j++) {
        const int row = Values::row_of_word(j), i = Values::index_of(row, column + j / 2 * 8);
        const float low = values.at[i] * factor.at[row], high = values.at[i + 1] * factor.at[row];
        pairs.at[j] = pack_pair<FORMAT>(low, high);
        probe = fmaf(low, high, probe);
      }
      writer.put(column, pairs);
    }
    writer.send(first);
  }
  return probe;
}

// ---- Residual: a signed byte for each element of the output, with the first 8 bits that its rounding dropped ----
//
// Where a row's weight lies almost wholly on one key, dP and rowsum(dO x O) nearly cancel, and O alone is too coarse.

constexpr int RESIDUAL_SHIFT = FORMAT == BF16 ? 8 : 5;  // from a float's last bit to a residual's

// In the second byte.
DEVICE u32 residual_of(float exact, float rounded) {
  constexpr int END = 128 << RESIDUAL_SHIFT;
  const int steps = min(int(float_to_bits(exact) - float_to_bits(rounded) + (1 << RESIDUAL_SHIFT) / 2), END - 1);
  return u32(FORMAT == BF16 ? steps : max(steps, -END)) << (8 - RESIDUAL_SHIFT);  // fp16 has subnormals
}

DEVICE u32 residuals_of(const Four &exact) {
  u32 halves[2];
  UNROLL for (int i = 0; i < 2; i++) {
    const u32 pair = pack_pair<FORMAT>(exact.at[2 * i], exact.at[2 * i + 1]);
    halves[i] = pick_bytes(residual_of(exact.at[2 * i], unpack_pair<FORMAT>(pair, false)),
                           residual_of(exact.at[2 * i + 1], unpack_pair<FORMAT>(pair, true)), 0x51);
  }
  return pick_bytes(halves[0], halves[1], 0x5410);
}

DEVICE float with_residual(float rounded, u32 residuals, int byte) {
  const int steps = int(residuals << (24 - 8 * byte)) >> 24;
  return bits_to_float(float_to_bits(rounded) + steps * (1 << RESIDUAL_SHIFT));
}

// They are dense, in the shape of the output.
DEVICE u64 residual_address(const Params &params, Place place, int down) {
  const u64 token = u64(place.batch) * params.q_length + (place.row + down);
  return params.out_residual + (token * params.heads + place.head) * VALUE_DIM;
}

// ---- Sequences: a block's lengths, and where its rows lie in the tensors ----

constexpr int BLOCK_M = 128;  // query rows in a block
constexpr int BLOCK_N = 48;  // keys in a tile

// Query rows from `row` on, counted within their sequence.
struct Block {
  int batch, head, row;

  DEVICE Block down(int rows) const {
    Block lower = *this;
    lower.row += rows;
    return lower;
  }
};

// One head's block of rows, or tile of keys.
struct HeadAndStart { u32 head, start; };

DEVICE Block warp_uniform(Block block) {
  block.batch = warp_uniform(block.batch);
  block.head = warp_uniform(block.head);
  block.row = warp_uniform(block.row);
  return block;
}

DEVICE int first_column_of(Block block) {
  return 0;
}

DEVICE u32 rows_per_token(const Params &) { return 1; }
DEVICE int block_heads(const Params &params) { return params.heads; }
DEVICE int kv_head_of(const Params &params, int head) { return (u32)head / ((u32)params.heads / params.kv_heads); }
DEVICE int token_of(const Params &params, int row) { return (u32)row / rows_per_token(params); }

// One row of a block, with its own query head, and its token as `row`.
DEVICE Block query_at(const Params &params, Block rows, int down) {
  rows.head = rows.head * rows_per_token(params) + u32(rows.row + down) % rows_per_token(params);
  rows.row = token_of(params, rows.row + down);
  return rows;
}

// Token t has the position t + position among the keys.
struct Sequence {
  int q_length, kv_length, position;
};

DEVICE Sequence sequence_of(const Params &params, Block block) {
  const int q_length = params.q_length, kv_length = params.kv_length, position = params.position;
  Sequence sequence = {q_length, kv_length, position};
  return sequence;
}

DEVICE int row_count(const Params &params, Block block) {
  return sequence_of(params, block).q_length * rows_per_token(params);
}
DEVICE bool row_exists(const Params &params, Block block, int down) {
  return block.row + down < row_count(params, block);
}

// Rows past the end stand for the last one, where something must be read for them.
DEVICE Block nearest_query(const Params &params, Block rows, int down) {
  return query_at(params, rows, min(down, row_count(params, rows) - 1 - rows.row));
}

DEVICE Run query_place(const Params &params, Block block) {
  return {{block.batch, block.head, block.row}, params.q_length - block.row};
}

DEVICE u64 first_lse(const Params &params, Block query) {
  return u64(query.batch * params.heads + query.head) * params.q_length;
}

DEVICE u64 lse_index(const Params &params, Block rows, int down) {
  return first_lse(params, rows) + rows.row + down;
}

DEVICE u64 query_address(const Params &params, const Tensor &tensor, Block rows, int down) {
  return row_address(tensor, query_place(params, rows), down);
}

DEVICE u32 blocks_in(const Params &params, u32 tokens) {
  return (tokens * rows_per_token(params) + BLOCK_M - 1) / BLOCK_M;
}
DEVICE int tiles_holding(u32 keys) { return (keys + BLOCK_N - 1) / BLOCK_N; }

// ---- Range: which keys a row sees. Both ends of that range only ever move up with the row ----

// One past the last key of `row`.
DEVICE int key_limit(const Params &params, Sequence sequence, int row) {
  return sequence.kv_length;
}

// Rows past the end follow the last one, so that they too meet a key before the steady tiles.
DEVICE int key_start(const Params &params, Sequence sequence, int row) {
  int start = 0;
  return start;
}

// Whether every row of the block has `count` keys from `first_key` on in its range.
DEVICE bool is_within_range(const Params &params, Block block, int first_key, int count) {
  const Sequence sequence = sequence_of(params, block);
  return key_start(params, sequence, block.row + BLOCK_M - 1) <= first_key &&
         key_limit(params, sequence, block.row) >= first_key + count;
}

// ---- Keys: where a sequence's keys lie in the tensors ----

DEVICE Run key_place(const Params &params, Block block, int kv_head, int key) {
  return {{block.batch, kv_head, key}, params.kv_length - key};
}

// A sequence's first block.
template <bool SOUND = false> DEVICE Block sequence_at(const Params &params, int batch) {
  Block block = {batch};
  return block;
}

// ---- Fill: results that attention does not compute are zero, or NaN where a mistake has spoiled them ----

template <int COLUMNS> DEVICE void fill_row(const Tensor &tensor, Place place, bool spoiled) {
  const u32 pair = spoiled ? 0x7fff7fff : 0;
  ROLLED for (int column = 0; column < COLUMNS; column += 8)
    global_store_if(true, row_address(tensor, place, 0) + 2 * column, {{pair, pair, pair, pair}});
}

DEVICE void clear_residuals(const Params &params, Place place) {
  ROLLED for (int column = 0; params.out_residual && column < VALUE_DIM; column += 8)
    global_store_eight_if(true, residual_address(params, place, 0) + column, 0);
}

DEVICE void fill_query(const Params &params, Place place, bool spoiled) {
  fill_row<VALUE_DIM>(params.out, place, spoiled), clear_residuals(params, place);
  const u64 index = u64(place.batch * params.heads + place.head) * params.q_length + place.row;
  if (params.lse) store_float(params.lse, index, spoiled ? not_a_number() : -infinity());
}

// ---- Tiles: those of the keys that a block visits ----

// Tiles are visited from count - 1 down to 0. Those below `steady`, down to `last_steady`, need no mask, and every
// row has met a key before it reaches them. The others are edge tiles.
struct TileRange { int count, steady, last_steady; };

// Tiles are numbered from the first one that the whole block sees.
DEVICE int unsplit_first_key(const Params &params, Block rows, int tile) {
  return tile * BLOCK_N;
}

DEVICE TileRange unsplit_tiles(const Params &params, Block rows, int count) {
  if (!row_exists(params, rows, 0)) return {};
  const Sequence sequence = sequence_of(params, rows);
  const int last_row = min(rows.row + count, row_count(params, rows)) - 1, origin = unsplit_first_key(params, rows, 0);
  int plain_end = key_limit(params, sequence, rows.row);
  const u32 steady_keys = params.scale < 0 ? 0 : max(plain_end - origin - 1, 0);
  return {tiles_holding(key_limit(params, sequence, last_row)), int(steady_keys / BLOCK_N), 0};
}

DEVICE int first_tile_of(Block rows) { return 0; }

DEVICE int first_key_of(const Params &params, Block rows, int tile) {
  return unsplit_first_key(params, rows, first_tile_of(rows) + tile);
}

// The tiles that `count` rows visit.
DEVICE TileRange key_tiles(const Params &params, Block rows, int count) {
  return unsplit_tiles(params, rows, count);
}

// ---- Work: an item is a block of rows, or its share where V's columns are sliced or the keys are split ----

constexpr int BLOCK_COLUMNS = 128;  // of V and the output, in one item
constexpr u32 SLICES = 1;
DEVICE u32 split_count(const Params &params) { return 1; }
DEVICE bool is_split(const Params &params, Block) { return split_count(params) > 1; }

DEVICE bool sits_out(Block, int) { return false; }

struct Work {
  using Item = Block;

  static DEVICE u32 heads(const Params &params) { return block_heads(params); }
  static DEVICE u32 blocks_of_head(const Params &params, int q_length, int) { return blocks_in(params, q_length); }

  // A head's blocks are neighbours, so they find its K and V in L2.
  static DEVICE HeadAndStart order(const Params &params, u32 index, u32, int q_length, int) {
    return {index / blocks_in(params, q_length), index % blocks_in(params, q_length) * BLOCK_M};
  }

  static DEVICE u32 items_in(const Params &params, u32 blocks) { return blocks * split_count(params) * SLICES; }
  static DEVICE u32 block_number(const Params &params, u32 index) { return index / SLICES / split_count(params); }

  static DEVICE Item item(const Params &params, Block block, u32 index) {
    return block;
  }
};

// ---- Scheduler: numbers a call's work items, and hands each CTA its own ----
//
// The pass's `Work` says what the items are and in which order they go. The `Deal` says which numbers a CTA gets.

DEVICE u32 block_count(const Params &params) {
  return Work::blocks_of_head(params, params.q_length, params.kv_length) * Work::heads(params) * params.batch;
}

// The whole batch counts as one sequence with more heads.
DEVICE Block block_at(const Params &params, u32 index) {
  const u32 heads = Work::heads(params);
  const HeadAndStart at = Work::order(params, index, params.batch * heads, params.q_length, params.kv_length);
  Block block = sequence_at(params, at.head / heads);
  block.head = at.head % heads, block.row = at.start;
  return block;
}

DEVICE u32 item_count(const Params &params) { return Work::items_in(params, block_count(params)); }

// The grid has a CTA for each item.
struct Deal {
  const u32 index = cta_index();

  DEVICE bool draw(const Params &params) {
    return true;
  }
};

struct Scheduler {
  Deal deal;

  // Returns whether there was one left.
  DEVICE bool next(const Params &params, Work::Item &item) {
    if (!deal.draw(params)) return false;
    item = Work::item(params, block_at(params, Work::block_number(params, deal.index)), deal.index);
    return true;
  }
};

// ---- Places: the row and the key of each of a thread's scores. A fragment's rows are query rows ----

using Scores = Fragment<BLOCK_N>;
using Weights = Scores::Rounded;

enum Step {
  FIRST,   // a block's first tile, in a loop that overlaps it with the end of the block before
  EDGE,    // a tile that may need the mask, or the exact softmax
  STEADY,  // a tile that needs neither
  UNSEEN,  // a tile that only other warps' rows see
};

struct Where {
  const Params &params;
  const Block rows;  // from the fragment's first on
  const Step step;
  const int tile;
};

// Finding the keys may read a list of tiles, so only code that needs them asks for this.
struct Places : Where {
  static constexpr bool KEYS_ARE_COLUMNS = true;
  const Sequence sequence;
  const int first_key = first_key_of(params, rows, tile);

  DEVICE Places(Where at) : Where(at), sequence(sequence_of(params, rows)) {}

  // Rows and keys past the end stand for the last one, so that something can be read for them.
  DEVICE Block query(int i) const { return nearest_query(params, rows, Scores::lane_row(Scores::row_of(i))); }
  DEVICE int key(int i) const {
    return min(first_key + Scores::lane_column() + Scores::column_of(i), sequence.kv_length - 1);
  }

  // From the key to the row's position, as a base and a constant. Rows of one head share their base.
  static DEVICE constexpr int base_row(int r) { return 0; }
  DEVICE float base_distance(int r, int less = 0) const {
    const int row = query_at(params, rows, Scores::lane_row(r)).row;
    return row + sequence.position - first_key - Scores::lane_column() - less;
  }
  static DEVICE constexpr int further_distance(int i) {
    return Scores::row_gap(Scores::row_of(i) - base_row(Scores::row_of(i))) - Scores::column_of(i);
  }

  // The columns that a thread's row r may see, counted from its lane's first.
  DEVICE bool has_hidden_start() const {
    return false && key_start(params, sequence, rows.row + Scores::WARP_ROWS - 1) > first_key;
  }
  DEVICE bool has_hidden_end() const { return key_limit(params, sequence, rows.row) < first_key + BLOCK_N; }
  DEVICE int first_column(int r) const {
    return key_start(params, sequence, rows.row + Scores::lane_row(r)) - first_key - Scores::lane_column();
  }
  DEVICE int end_column(int r) const {
    return key_limit(params, sequence, rows.row + Scores::lane_row(r)) - first_key - Scores::lane_column();
  }
};

// ---- Mask: hides the scores that a row must not see. Each pass's Places say where those lie ----

// It comes first, since a hidden score is minus infinity whatever the scale's sign.
template <class Tile> DEVICE void make_scale_positive(const Params &params, Tile &scores) {
  if (params.scale < 0)
    UNROLL for (int i = 0; i < Tile::SIZE; i++) scores.at[i] = -scores.at[i];
}

template <bool START, bool END, class Tile> DEVICE void hide_out_of_range(Places at, Tile &scores) {
  int first[Tile::ROWS], end[Tile::ROWS];
  UNROLL for (int r = 0; r < Tile::ROWS; r++) {
    if (START) first[r] = at.first_column(r);
    if (END) end[r] = at.end_column(r);
  }
  UNROLL for (int i = 0; i < Tile::SIZE; i++) {
    const int r = Tile::row_of(i), column = Tile::column_of(i);
    if ((START && column < first[r]) || (END && column >= end[r])) scores.at[i] = -infinity();
  }
}

template <class Tile> DEVICE void hide_masked(Places at, Tile &scores) {
}

template <class Tile> DEVICE void mask(Places at, Tile &scores) {
  hide_masked(at, scores);
  if (at.has_hidden_start()) hide_out_of_range<true, false>(at, scores);
  if (at.has_hidden_end()) hide_out_of_range<false, true>(at, scores);
}

// ---- Features: what happens to scores, weights and results beyond plain attention ----

// A row whose keys have all been seen. Its output is still to be multiplied by `factor`.
struct Result {
  int head;
  u64 index;  // as in the LSE
  bool exists;
  float factor, lse;
};

// The hooks, in the order of their calls. A feature's struct hides those that it needs, and may take
// Places for Where.
struct Feature {
  DEVICE void begin_block(const Params &, Block rows) {}
  // Before the scores are there.
  DEVICE void begin_tile(Where) {}
  // A modifier takes over the scale that reaches it, and params.scale is what remains after them all.
  template <class Tile> DEVICE void on_scores(Where, Tile &scores, Tile &derivatives) const {}
  // After the masks, on a tile that may have them.
  DEVICE void on_edge(Where, Scores &scores) const {}
  // A factor for each row's scores, which costs nothing because it joins the softmax's own.
  DEVICE void on_gain(Where, PerRow &gain) const {}
  template <class Sums> DEVICE void on_output(Where, Sums &output) const {}
  DEVICE void on_weights(Where, Weights &weights) const {}
  // This one may come after the next block has begun, or in another kernel, so it must not use the struct's state.
  DEVICE void on_result(const Params &, Result &row) const {}
};

struct Features {
  template <class... All> DEVICE void begin_tile(All &&...all) { }
  template <class... All> DEVICE void on_scores(All &&...all) { }
  template <class... All> DEVICE void begin_block(All &&...all) { }
  template <class... All> DEVICE void on_edge(All &&...all) { }
  template <class... All> DEVICE void on_gain(All &&...all) { }
  template <class... All> DEVICE void on_output(All &&...all) { }
  template <class... All> DEVICE void on_weights(All &&...all) { }
  template <class... All> DEVICE void on_result(All &&...all) { }

  // Returns the derivatives of the new scores by the old.
  template <class Tile> DEVICE Tile modify(Where at, Tile &scores) {
    Tile derivatives = Tile::all(1.f);
    on_scores(at, scores, derivatives);
    return derivatives;
  }
};

// What the weights that are not dropped must be multiplied by.
DEVICE float weight_gain(const Params &params) { return 1.f; }

// ---- Online softmax. Each of its choices is a small type: Exp, Share, Sum and Max ----

// What the output so far must be multiplied by, once the tensor cores have let go of it.
struct Decay {
  bool needed;
  PerRow factor;
  int eighths;  // of it that tensor cores may scale, because all rows have the same factor
};

// What a row sum can be told. Each kind hides what it needs, and has total(r, from_product).
struct AnySum {
  static constexpr bool TAKES_SHARE = false;

  DEVICE void scale(PerRow) {}
  DEVICE void add_four(const float *) {}
  DEVICE void add_share(const float *) {}
  DEVICE void end_tile() {}
  DEVICE void resume(PerRow) {}  // from another thread's total
  DEVICE void add_rounded(const Weights &) {}
};

struct Exp {
  static DEVICE float of(float x, int) { return fast_exp2(x); }
  static DEVICE Pair of(Pair x, int) { return {fast_exp2(x.low), fast_exp2(x.high)}; }
};

// Softmax arithmetic on TF32 MMAs, as in FlashAttention-T. They cut each value to 10 mantissa bits, and turn a whole
// fragment to NaN if it holds an infinity.

DEVICE float constant_in(u32 lanes, float constant) { return lanes >> lane_index() & 1 ? constant : 0.f; }

// x = factor x + the addend of its row, for one fragment.
DEVICE void tensor_multiply_add(float *x, float factor, float upper_addend, float lower_addend) {
  const float rounded = bits_to_float(float_to_bits(factor) + 0x1000);  // so that the cut rounds to nearest
  float d[4] = {upper_addend, lower_addend, upper_addend, lower_addend};
  mma_tf32(d, x, constant_in(0x08040201, rounded), constant_in(0x80402010, rounded));
  x[0] = d[0], x[2] = d[1], x[1] = d[2], x[3] = d[3];
}

// Two rows' sums across the quad, each in two parts.
struct TensorSum {
  float parts[4];

  static DEVICE constexpr int row_in(int part) { return "0101"[part] - '0'; }
  DEVICE void add(const float *x) { mma_tf32(parts, x, constant_in(0x0f0f0f0f, 1.f), constant_in(0xf0f0f0f0, 1.f)); }
  DEVICE void scale(PerRow factor) { UNROLL for (int i = 0; i < 4; i++) parts[i] *= factor.at[row_in(i)]; }
  DEVICE float total(int row) const {
    float sum = 0.f;
    UNROLL for (int i = 0; i < 4; i++) sum += row_in(i) == row ? parts[i] : 0.f;
    return sum;
  }
};

// The paper's method: a share of a tile's 8-column fragments is scaled on the tensor cores.
struct Share {
  int eighths = 0;  // known when compiling

  // The share is spread evenly, so that the two kinds of instruction interleave.
  DEVICE bool takes(int fragment) const { return fragment * eighths % 8 < eighths; }

  static DEVICE void multiply_add(float *x, float factor, PerRow shift) {
    tensor_multiply_add(x, factor, -shift.at[0], -shift.at[1]);
  }

  template <class Tile> static DEVICE void scale(Tile &tile, Decay decay) {
    UNROLL for (int first = 0; first < Tile::SIZE; first += 4) {
      if (Share{decay.eighths}.takes(first / 4)) tensor_multiply_add(tile.at + first, decay.factor.at[0], 0.f, 0.f);
      else UNROLL for (int i = first; i < first + 4; i++) tile.at[i] *= decay.factor.at[Tile::row_of(i)];
    }
  }
};

struct LaneSum : AnySum {
  PerRow lane = {};  // this lane's share

  DEVICE void scale(PerRow factor) { lane.scale(factor); }
  DEVICE void resume(PerRow total) { lane = total; }
  DEVICE float total(int r, float) const { return Scores::row_sum(lane.at[r]); }
};

// Adds the weights in float32, as FlashAttention does.
struct UnroundedSum : LaneSum {
  DEVICE void add_four(const float *x) {
    UNROLL for (int i = 0; i < 4; i += 2) lane.at[Scores::row_of(i)] += x[i] + x[i + 1];
  }
  DEVICE void end_tile() { pin(lane.at); }
};

// The paper's method: TF32 MMAs add up the tensor cores' share.
struct Sum : UnroundedSum {
  static constexpr bool TAKES_SHARE = true;
  TensorSum shared = {};

  DEVICE void scale(PerRow factor) { UnroundedSum::scale(factor), shared.scale(factor); }
  DEVICE void add_share(const float *x) { shared.add(x); }
  DEVICE float total(int r, float) const { return UnroundedSum::total(r, 0.f) + shared.total(r); }
};

// A row's top score gets the weight 2^-HEADROOM.
constexpr float HEADROOM = 0.f;

// The exact step, which edge tiles take whatever the kind of maximum. Each kind adds steady(), and hides what else it
// needs. Both steps give the shift of the scaled scores, and keep the sum in their units.
struct AnyMax {
  static constexpr bool IS_SHARED = false;  // between a warp's rows
  static constexpr float HUGE_SHIFT = 4096.f;  // past this, the rounding of top x scale would show in the weights
  PerRow top = PerRow::all(-infinity());  // the unscaled score that the weights are relative to

  static DEVICE float shift_for(const Params &params, float score) { return fmaf(score, params.scale_log2, HEADROOM); }
  static DEVICE float unscaled(const Params &params, float x) {
    return x * fast_reciprocal(fmaxf(params.scale_log2, 0x1p-126f));
  }
  static DEVICE bool is_huge(float shift) { return fabsf(shift) > HUGE_SHIFT; }
  DEVICE float origin(int r) const { return top.at[r] == -infinity() ? 0.f : top.at[r]; }
  DEVICE PerRow shifts(const Params &params) const {
    return per_row([&](int r) { return shift_for(params, top.at[r]); });
  }

  // Moves `top` up to this tile's maxima.
  template <bool FIRST>
  DEVICE Decay raise(const Params &params, Scores &scores, PerRow maxima, Sum &sum, PerRow &shift) {
    Decay decay = {!FIRST};
    UNROLL for (int r = 0; r < PerRow::SIZE; r++) {
      const float before = top.at[r];
      top.at[r] = fmaxf(before, Scores::row_max(maxima.at[r]));
      if (!FIRST) decay.factor.at[r] = fast_exp2((before - origin(r)) * params.scale_log2);
      shift.at[r] = shift_for(params, origin(r));
    }
    if (!FIRST) sum.scale(decay.factor);
    if (warp_any(any_row([&](int r) { return is_huge(shift.at[r]); }))) {
      UNROLL for (int i = 0; i < Scores::SIZE; i++) scores.at[i] -= origin(Scores::row_of(i));
      shift = PerRow::all(HEADROOM);
    }
    return decay;
  }

  DEVICE Decay begin_steady(const Params &, Sum &) { return {}; }
  template <Step> DEVICE bool must_thaw(const Weights &) const { return false; }
  DEVICE PerRow thaw(const Params &, Scores &, Sum &) { return {}; }

  // Whether the steady steps turned out to be safe for a row.
  DEVICE bool held(const Params &, float row_sum, int r) const { return true; }
};

// The paper's method: one top for all of a warp's rows, because an MMA can rescale the output only by one factor for
// all of them. Its shift is a whole number, so that factor is a power of two.
struct Max : AnyMax {
  static constexpr bool IS_SHARED = true;
  float whole_shift = 0.f;

  static DEVICE float highest_of(PerRow rows) {
    UNROLL for (int r = 1; r < PerRow::SIZE; r++) rows.at[0] = fmaxf(rows.at[0], rows.at[r]);
    return rows.at[0];
  }

  DEVICE Decay share_top(const Params &params, float lane_maximum, PerRow before, Sum &sum) {
    float highest = lane_maximum;
    UNROLL for (int lanes = 1; lanes < 32; lanes *= 2) highest = fmaxf(highest, shuffle_xor(highest, lanes));
    const float whole = truncf(highest * params.scale_log2);
    Decay decay = {true};
    UNROLL for (int r = 0; r < PerRow::SIZE; r++) {
      decay.factor.at[r] = fast_exp2(before.at[r] - whole);
      top.at[r] = unscaled(params, whole);
    }
    whole_shift = whole;
    sum.scale(decay.factor);
    return decay;
  }

  // Edge tiles leave each row its own top.
  DEVICE Decay begin_steady(const Params &params, Sum &sum) {
    return share_top(params, highest_of(top), per_row([&](int r) { return top.at[r] * params.scale_log2; }), sum);
  }

  DEVICE Decay steady(const Params &params, Scores &scores, Sum &sum, PerRow &shift) {
    const float highest = highest_of(scores.lane_maxima());
    Decay decay = {};
    if (warp_any(highest * params.scale_log2 >= whole_shift + 1))
      decay = share_top(params, highest, PerRow::all(whole_shift), sum);
    shift = PerRow::all(whole_shift + HEADROOM);
    return decay;
  }

  // A row far below its neighbours loses its weights to underflow, and then has a small sum.
  DEVICE bool held(const Params &params, float row_sum, int r) const {
    constexpr float LEAST_SUM = 0x1p-60f;
    return (row_sum >= LEAST_SUM) & (row_sum < infinity()) & !is_huge(shift_for(params, origin(r)));
  }
};

struct Softmax {
  // For `flasht profile` to compare with, steady tiles may keep their MMAs and lose their vector work.
  static constexpr bool IS_BARE = false;
  Max max;
  Sum sum;
  Share share;

  // Turns a tile's scores, times `gain`, into weights. `early` is told the decay before the exponentials begin.
  template <Step STEP, class... Early> DEVICE Decay step(const Params &params, Scores &scores, PerRow gain, Early... early) {
    if (STEP == FIRST) max = {}, sum = {};
    PerRow shift;
    Decay decay = STEP == STEADY ? max.steady(params, scores, sum, shift)
                                 : max.raise<STEP == FIRST>(params, scores, scores.lane_maxima(), sum, shift);
    if (STEP == STEADY && Max::IS_SHARED) decay.eighths = share.eighths;
    (early(decay), ...);
    exponentiate<STEP == STEADY>(params, scores, gain, shift);
    return decay;
  }

  template <bool STEADY> DEVICE void exponentiate(const Params &params, Scores &scores, PerRow gain, PerRow shift) {
    constexpr bool SKIPS = IS_BARE && STEADY;
    UNROLL for (int first = 0; first < Scores::SIZE; first += 4) {
      float *x = scores.at + first;
      const bool shared = share.takes(first / 4);
      if (STEADY && shared) share.multiply_add(x, params.scale_log2, shift);
      else if (!SKIPS) UNROLL for (int i = 0; i < 4; i++)
        x[i] = fmaf(x[i], params.scale_log2 * gain.at[Scores::row_of(i)], -shift.at[Scores::row_of(i)]);
      if (!SKIPS) UNROLL for (int i = 0; i < 4; i++) x[i] = Exp::of(x[i], first + i);
      if (shared && Sum::TAKES_SHARE) sum.add_share(x);
      else if (!SKIPS) sum.add_four(x);
    }
    sum.end_tile();
  }

  // Whether the rounded weights have left their format's range. thaw() then scales them, to be rounded again.
  template <Step STEP> DEVICE bool must_thaw(const Weights &weights) const { return max.must_thaw<STEP>(weights); }
  DEVICE PerRow thaw(const Params &params, Scores &weights) { return max.thaw(params, weights, sum); }

  template <Step STEP> DEVICE void add_rounded(const Weights &weights) {
    if (!(IS_BARE && STEP == STEADY)) sum.add_rounded(weights);
  }

  DEVICE float log_sum_exp(const Params &params, float row_sum, int r) const {
    return fmaf(max.origin(r), fabsf(params.scale), (fast_log2(row_sum) + HEADROOM) * 0.69314718f);
  }
};

// ---- Output: the sum of P V so far ----

struct Output : Fragment<128> {
  static constexpr int VALUES = Fragment<BLOCK_COLUMNS>::SIZE;  // those before any row sum
  float unit = 1.f;  // what they have yet to be multiplied by

  DEVICE void decay(Decay decay) {
    if (decay.needed) Share::scale(*this, decay);
  }
  DEVICE void scale_values(float factor) { UNROLL for (int i = 0; i < VALUES; i++) at[i] *= factor; }
  DEVICE float product_with_ones(int r) const {
    return 0.f;
  }
};

DEVICE u32 output_staging(Block rows) {
  return shared_base() + 0 + (u32)rows.row % BLOCK_M * 128;
}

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

// ---- Walk: takes a worker through its tiles from `tile` down, each with the step that it needs ----

template <class Worker> DEVICE void walk_steady_tiles(const Params &params, Worker &worker, int tile, int last) {
  if constexpr (Max::IS_SHARED)
    if (tile >= last) worker.begin_steady();
  // Counted apart from `tile`: ptxas otherwise lets the last exponentials slip past the wait for P V.
  ROLLED for (int left = tile + 1 - last; left > 0; left--) worker.template step<STEADY>(left - 1 + last);
}

template <class Worker> DEVICE void walk_tiles(const Params &params, Worker &worker, int tile, TileRange tiles) {
  ROLLED for (; tile >= tiles.steady; tile--) worker.template step<EDGE>(tile);
  walk_steady_tiles(params, worker, tile, 0);
}

// ---- Tiles in shared memory: chunks of ROWS rows by 64 columns, which all threads fill together ----

constexpr int THREADS = 128;

// 16 bytes into shared memory, or zeros where they do not exist.
DEVICE void copy_piece(u32 to, u64 from, bool exists) {
  copy_async(to, from, exists);
}

// Eight elements.
template <int BYTES> DEVICE void copy(u32 to, u64 from, bool exists) {
  copy_piece(to, from, exists);
}

// Until every thread's copies have landed, and every warp is done with the tiles that it was reading.
DEVICE void await_tiles() {
  await_copies();
  barrier_sync(0, THREADS);
}

template <u32 FIRST, int ROWS, int COLUMNS, int CHUNKS = (COLUMNS + 63) / 64, int BYTES = 2>  // of an element
struct SharedTile {
  static constexpr int PADDED_COLUMNS = (COLUMNS + 15) / 16 * 16;
  static constexpr u32 CHUNK_BYTES = ROWS * 128;
  u32 stage = 0;
  u64 source = 0;  // of this thread's first piece of the next tile

  DEVICE u32 base(u32 stages_on = 0) const {
    return shared_base() + FIRST + (stage ^ stages_on) * CHUNKS * CHUNK_BYTES;
  }
  DEVICE void aim(const Tensor &tensor, Place from, int first_column = 0) {
    source = row_address(tensor, from, thread_index() / 8) + BYTES * (thread_index() % 8 * 8) + BYTES * first_column;
  }

  // 16 bytes at `column`, which is 16 x step or 8 more. `top_row` is a multiple of 8.
  DEVICE u32 address(int top_row, u32 row, int step, u32 upper_columns) const {
    return base() + step / 4 * CHUNK_BYTES + top_row * 128 + swizzled(row, step % 4 * 2 + upper_columns);
  }

  static constexpr int ROWS_AT_ONCE = THREADS / 8;
  static DEVICE bool has_row(int down) { return down + ROWS_AT_ONCE <= ROWS || down + thread_index() / 8 < ROWS; }

  // This thread's pieces of a row. Absent rows, and the padding columns, become zero: memory there could hold NaN.
  DEVICE void load_row(u32 stages_on, int down, u64 from, bool exists) const {
    const u32 piece = thread_index() % 8, first_row = thread_index() / 8;
    const u32 offset = ROWS_AT_ONCE % 8 ? swizzled(down + first_row, piece) : down * 128 + swizzled(first_row, piece);
    const u32 to = base(stages_on) + offset;
    UNROLL for (int chunk = 0; chunk < CHUNKS; chunk++) {
      const int column = 64 * chunk + 8 * piece;
      if (column < PADDED_COLUMNS)
        copy<BYTES>(to + chunk * CHUNK_BYTES, from + 64 * BYTES * chunk, exists && column < COLUMNS);
    }
  }

  // Loads a tile of which `rows` rows exist, and moves on to the one before it.
  DEVICE void load(const Tensor &tensor, u32 stages_on = 0, int rows = ROWS) {
    u64 from = source;
    source -= ROWS * tensor.row_stride;
    UNROLL for (int down = 0; down < ROWS; down += ROWS_AT_ONCE, from += ROWS_AT_ONCE * tensor.row_stride) {
      if (!has_row(down)) break;
      load_row(stages_on, down, from, rows >= ROWS || int(down + thread_index() / 8) < rows);
    }
  }
};

// ---- Writer: lanes store the staged rows themselves ----

// `Target` says where the buffer and each row are, and which elements exist.
template <class Target> struct StagedWriter {
  const Target target;

  DEVICE u32 buffer() const { return target.buffer(); }
  DEVICE void begin(int) const { warp_sync(); }
  DEVICE void put(int column, Words pairs) const { stage_pairs(buffer(), column, pairs); }

  DEVICE void send(int first_column) const {
    const int piece = lane_index() % 8, column = first_column + 8 * piece;
    warp_sync();
    UNROLL for (int down = 0; down < Layout::WARP_ROWS; down += 4) {
      const int row = down + lane_index() / 8;
      const u64 to = target.address(row, column);
      const Words values = shared_load(buffer() + swizzled(row, piece));
      global_store_if(target.has(row, column), to, values);
    }
  }
};

struct OutputRows {
  const Params &params;
  const Block rows;

  DEVICE u32 buffer() const { return output_staging(rows); }
  DEVICE bool has(int row, int column) const { return row_exists(params, rows, row) && column < BLOCK_COLUMNS; }
  DEVICE u64 address(int row, int column) const {
    return query_address(params, params.out, rows, row) + 2 * (first_column_of(rows) + column);
  }
};
using Writer = StagedWriter<OutputRows>;

// ---- The residuals of a warp's rows. A row's four lanes trade theirs, so that each stores eight neighbours ----

DEVICE u32 trade(u32 word, int lanes) { return float_to_bits(shuffle_xor(bits_to_float(word), lanes)); }

// Each word has two pairs of a lane's bytes. A lane gets the pair of its own number from each of the four.
DEVICE u64 transposed_pairs(u32 first, u32 second) {
  const bool upper = lane_index() & 2, odd = lane_index() & 1;
  const u32 own = upper ? second : first, traded = trade(upper ? first : second, 2);
  const u32 lower_halves = upper ? 0x1054 : 0x5410, upper_halves = lower_halves + 0x2222;
  const u32 kept = pick_bytes(own, traded, odd ? upper_halves : lower_halves);
  const u32 got = trade(pick_bytes(own, traded, odd ? lower_halves : upper_halves), 1);
  const u32 order = odd ? 0x1054 : 0x5410;
  return pick_bytes(kept, got, order) | u64(pick_bytes(kept, got, order + 0x2222)) << 32;
}

template <class Sums> DEVICE void store_residuals(const Params &params, Block rows, const Sums &output, PerRow factor) {
  pin(factor.at);  // or the products would be shared with the output, and spill
  UNROLL for (int r = 0; r < PerRow::SIZE; r++) {
    const int lane_column = 4 * Output::lane_column();
    const u64 to = residual_address(params, query_place(params, query_at(params, rows, Output::lane_row(r))), 0) +
                   first_column_of(rows) + lane_column;
    UNROLL for (int column = 0; column < BLOCK_COLUMNS; column += 32) {
      const u64 eight = transposed_pairs(residuals_of(four_of(output, column, r, factor.at[r])),
                                         residuals_of(four_of(output, column + 16, r, factor.at[r])));
      const bool has_column = column + 32 <= BLOCK_COLUMNS || column + lane_column < BLOCK_COLUMNS;
      global_store_eight_if(row_exists(params, rows, Output::lane_row(r)) && has_column, to + column, eight);
    }
  }
}

// ---- Epilogue: normalizes a warp's rows and writes them out ----

constexpr bool MAY_FAIL = true;  // if the softmax's steady steps were not safe, a block is done again

DEVICE void store_lse(const Params &params, Block rows, int r, float lse) {
  if (Output::lane_column() == 0 && row_exists(params, rows, Output::lane_row(r)) && first_column_of(rows) == 0)
    store_float(params.lse, lse_index(params, rows, Output::lane_row(r)), lse);
}

// What the features make of a row's factor and LSE.
DEVICE Result result_of(const Params &params, Block rows, int r, float factor, float lse) {
  const int down = Output::lane_row(r);
  Result row = {query_at(params, rows, down).head, lse_index(params, rows, down), row_exists(params, rows, down),
                factor, lse};
  Features().on_result(params, row);
  return row;
}

// Returns whether this lane's results can be trusted.
template <class Sums>
DEVICE bool store_rows(const Params &params, Block rows, const Softmax &softmax, const Sums &output) {
  PerRow sum, factor;
  UNROLL for (int r = 0; r < PerRow::SIZE; r++) {
    sum.at[r] = softmax.sum.total(r, output.product_with_ones(r));
    factor.at[r] = (sum.at[r] == 0.f ? 0.f : fast_reciprocal(sum.at[r]) * weight_gain(params)) * output.unit;
  }

  float probe = 0.f;
  if (!is_split(params, rows)) {
    constexpr bool HAS_HOOKS = false;  // otherwise the LSE may not be needed at all
    const auto plain_lse = [&](int r) { return softmax.log_sum_exp(params, sum.at[r], r); };
    PerRow lse;
    UNROLL for (int r = 0; HAS_HOOKS && r < PerRow::SIZE; r++) {
      const Result row = result_of(params, rows, r, factor.at[r], plain_lse(r));
      factor.at[r] = row.factor, lse.at[r] = row.lse;
    }
    if (params.out_residual) store_residuals(params, rows, output, factor);
    probe = store_fragment<BLOCK_COLUMNS>(Writer{params, rows}, output, factor);
    if (params.lse)
      UNROLL for (int r = 0; r < PerRow::SIZE; r++) store_lse(params, rows, r, HAS_HOOKS ? lse.at[r] : plain_lse(r));
  }

  // Only bf16's weights are large enough to overflow the output.
  constexpr bool PROBES = MAY_FAIL && true && !Softmax::IS_BARE;
  bool trusted = !PROBES || fabsf(probe) < infinity();
  UNROLL for (int r = 0; r < PerRow::SIZE; r++)
    trusted &= softmax.max.held(params, sum.at[r], r) | !row_exists(params, rows, Output::lane_row(r));
  return trusted;
}

// ---- Products: S = Q K^T and O += P V. Each piece of K or V is read once, for all of a warp's row tiles ----

constexpr int WARP_ROWS = 32, ROW_TILES = WARP_ROWS / 16;
using QTile = SharedTile<0, BLOCK_M, HEAD_DIM>;
using KTile = SharedTile<32768, BLOCK_N, HEAD_DIM, 2, 2>;
using VTile = SharedTile<57344, BLOCK_N, BLOCK_COLUMNS, 2, 2>;

// d += a b, 16 x 8 x 16.
DEVICE void multiply(float *d, const u32 *a, u32 b0, u32 b1) {
  mma<FORMAT>(d, a, b0, b1);
}

struct Query {
  const int warp_row;

  DEVICE Words read(int row_tile, int step) const {
    return load_matrices(QTile().address(warp_row + 16 * row_tile, lane_index() % 16, step, lane_index() / 16));
  }

  DEVICE void hold() {
  }

  // Adds 16 columns' share to the scores of 16 keys.
  static DEVICE void add_step(Scores (&scores)[ROW_TILES], const Words (&q)[ROW_TILES], const KTile &k,
                              int key, int step) {
    const u32 lane = lane_index();
    const Words keys = load_matrices(k.address(key, lane % 8 + lane / 16 * 8, step, lane / 8 % 2));
    UNROLL for (int r = 0; r < ROW_TILES; r++) {
      multiply(scores[r].at + key / 2, q[r].at, keys.at[0], keys.at[1]);
      multiply(scores[r].at + key / 2 + 4, q[r].at, keys.at[2], keys.at[3]);
    }
  }

  DEVICE void compute_scores(Scores (&scores)[ROW_TILES], const KTile &k) const {
    UNROLL for (int r = 0; r < ROW_TILES; r++) scores[r] = {};
    UNROLL for (int step = 0; step < 8; step++) {
      Words q[ROW_TILES];
      UNROLL for (int r = 0; r < ROW_TILES; r++) q[r] = read(r, step);
      UNROLL for (int key = 0; key < BLOCK_N; key += 16) add_step(scores, q, k, key, step);
    }
  }
};

DEVICE void accumulate_output(Output (&output)[ROW_TILES], const Weights (&weights)[ROW_TILES], const VTile &v) {
  UNROLL for (int key = 0; key < BLOCK_N; key += 16) {
    UNROLL for (int column = 0; column < BLOCK_COLUMNS; column += 16) {
      const Words values = load_transposed_matrices(v.address(key, lane_index() % 16, column / 16, lane_index() / 16));
      UNROLL for (int r = 0; r < ROW_TILES; r++) {
        multiply(output[r].at + column / 2, weights[r].at + key / 4, values.at[0], values.at[1]);
        if (column + 8 < BLOCK_COLUMNS)
          multiply(output[r].at + column / 2 + 4, weights[r].at + key / 4, values.at[2], values.at[3]);
      }
    }
  }
}

// ---- Loader: all threads copy the next tiles of K and V while they compute ----

struct Loader {
  static constexpr bool HAS_TWO_STAGES = true;
  const Params &params;
  const Block block;
  KTile k;
  VTile v;

  DEVICE int keys_in(int tile) const {
    return sequence_of(params, block).kv_length - first_key_of(params, block, tile);
  }

  // Where tiles follow each other in memory, only the first needs aiming for, and only it can end early.
  template <class Tiles>
  DEVICE void load(Tiles &tiles, const Tensor &tensor, int column, int tile, u32 stages_on, bool may_be_first) {
    tiles.load(tensor, stages_on, may_be_first ? keys_in(tile) : BLOCK_N);
  }
  DEVICE void load_k(int tile, u32 stages_on, bool may_be_first) {
    load(k, params.k, 0, tile, stages_on, may_be_first);
  }
  DEVICE void load_v(int tile, u32 stages_on, bool may_be_first) {
    load(v, params.v, first_column_of(block), tile, stages_on, may_be_first);
  }

  // Q, and the first tile.
  DEVICE void start(int tile) {
    const auto first = key_place(params, block, kv_head_of(params, block.head), first_key_of(params, block, tile));
    const Place keys = first;
    QTile q;
    q.aim(params.q, query_place(params, block));
    k.aim(params.k, keys), v.aim(params.v, keys, first_column_of(block));
    q.load(params.q, 0, row_count(params, block) - block.row);
    load_k(tile, 0, true);
    if (HAS_TWO_STAGES) load_v(tile, 0, true);
  }

  // With one stage, V loads under the scores, and the next K under the rest.
  DEVICE void await_k(int tile, bool may_be_first) {
    await_tiles();
    if (!HAS_TWO_STAGES) load_v(tile, 0, may_be_first);
    else if (tile > 0) load_k(tile - 1, 1, false), load_v(tile - 1, 1, false);
  }
  DEVICE void await_v(int tile) {
    if (HAS_TWO_STAGES) return;
    await_tiles();
    if (tile > 0) load_k(tile - 1, 0, false);
  }
  DEVICE void advance() {
    if (HAS_TWO_STAGES) k.stage ^= 1, v.stage ^= 1;
  }
};

// ---- Main loop: a CTA computes one block, and each warp ROW_TILES fragments of its rows ----

#define EACH_ROW_TILE UNROLL for (int t = 0; t < ROW_TILES; t++)

struct Warp {
  const Params &params;
  const Block block;
  Query query;
  Loader loader;
  Features features;
  Softmax softmax[ROW_TILES];
  Output output[ROW_TILES] = {};

  DEVICE Warp(const Params &params, Block block, int warp_row)
      : params(params), block(block), query{warp_row}, loader{params, block} {
    constexpr int EIGHTHS[] = {2, 2};
    features.begin_block(params, block);
    EACH_ROW_TILE softmax[t].share.eighths = EIGHTHS[t];
  }

  DEVICE Block rows_of(int row_tile) const { return block.down(query.warp_row + 16 * row_tile); }

  template <Step STEP> DEVICE void step(int tile) {
    const auto at = [&](int t) { return Where{params, rows_of(t), STEP, tile}; };
    loader.await_k(tile, STEP != STEADY);
    features.begin_tile(Where{params, block, STEP, tile});
    Scores scores[ROW_TILES];
    if (STEP != UNSEEN) query.compute_scores(scores, loader.k);
    loader.await_v(tile);

    if (STEP != UNSEEN) {
      Decay decay[ROW_TILES];
      Weights weights[ROW_TILES];
      EACH_ROW_TILE decay[t] = exponentiate<STEP>(at(t), features, softmax[t], scores[t]);
      EACH_ROW_TILE round_weights<STEP>(params, softmax[t], decay[t], scores[t], weights[t], output[t]);
      EACH_ROW_TILE features.on_output(at(t), output[t]);
      EACH_ROW_TILE features.on_weights(at(t), weights[t]);
      accumulate_output(output, weights, loader.v);
    }
    loader.advance();
  }

  DEVICE void begin_steady() { EACH_ROW_TILE output[t].decay(softmax[t].max.begin_steady(params, softmax[t].sum)); }

  // Returns whether this lane's results can be trusted.
  DEVICE bool run(bool exactly) {
    int tile = key_tiles(params, block, BLOCK_M).count - 1;
    if (tile >= 0) loader.start(tile), query.hold();

    TileRange tiles = key_tiles(params, rows_of(0), WARP_ROWS);
    ROLLED for (; tile >= tiles.count; tile--) step<UNSEEN>(tile);
    if (exactly) tiles.steady = 0;
    walk_tiles(params, *this, tile, tiles);

    bool trusted = true;
    EACH_ROW_TILE trusted &= store_rows(params, rows_of(t), softmax[t], output[t]);
    return trusted;
  }
};

DEVICE void compute_block(const Params &params, Block block) {
  const int warp_row = warp_uniform(thread_index() / 32 * WARP_ROWS);
  ROLLED for (bool exactly = false;; exactly = true) {
    const bool trusted = Warp(params, block, warp_row).run(exactly);
    if (!MAY_FAIL || exactly || !warp_uniform(cta_any(!trusted))) return;
  }
}

KERNEL(THREADS, 2) void flasht_forward_bf16_d128(ARGUMENT(Params) params) {
  Block block;
  if (Scheduler().next(params, block)) compute_block(params, warp_uniform(block));
}
