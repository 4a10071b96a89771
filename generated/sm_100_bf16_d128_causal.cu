// FlashT attention, forward: bf16, head dimension 128, value dimension 128, causal.
// Generated; edit the templates instead. Compile as C++17 for sm_100a.
// family=blackwell block_m=256 block_n=128 stages=2 q_stages=1 max=frozen
// row_sum=ones exp2_poly=1 weights=over_scores l2_mib=16 decode=off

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

DEVICE u32 cta_count() { return gridDim.x; }

// Lane 0's value. It also tells the compiler that the result may live in a uniform register.
DEVICE int warp_uniform(int value) { return __shfl_sync(~0u, value, 0); }

DEVICE float shuffle_xor(float value, int lanes) { return __shfl_xor_sync(~0u, value, lanes); }

DEVICE bool warp_any(bool vote) { return __any_sync(~0u, vote); }

DEVICE void warp_sync() { __syncwarp(); }

DEVICE bool elect_one() {
  u32 elected;
  asm volatile("{ .reg .pred p; elect.sync _|p, -1; selp.u32 %0, 1, 0, p; }" : "=r"(elected));
  return elected;
}

DEVICE void cta_sync() { __syncthreads(); }

DEVICE void barrier_sync(u32 id, u32 threads) { asm volatile("bar.sync %0, %1;" ::"r"(id), "r"(threads) : "memory"); }

template <int COUNT>
DEVICE void grow_registers() { asm volatile("setmaxnreg.inc.sync.aligned.u32 %0;" ::"n"(COUNT)); }

template <int COUNT>
DEVICE void shrink_registers() { asm volatile("setmaxnreg.dec.sync.aligned.u32 %0;" ::"n"(COUNT)); }

DEVICE void let_next_kernel_start() { asm volatile("griddepcontrol.launch_dependents;"); }

// Global memory is off limits until this returns.
DEVICE void await_previous_kernel() { asm volatile("griddepcontrol.wait;" ::: "memory"); }

DEVICE u32 shared_base() {
  extern __shared__ __align__(1024) unsigned char shared[];
  return (u32)__cvta_generic_to_shared(shared);
}

DEVICE u32 shared_load_word(u32 address) {
  u32 word;
  asm volatile("ld.shared.u32 %0, [%1];" : "=r"(word) : "r"(address) : "memory");
  return word;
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

DEVICE void shared_store(u32 address, Words words) {
  asm volatile("st.shared.v4.u32 [%4], {%0, %1, %2, %3};"
               ::"r"(words.at[0]), "r"(words.at[1]), "r"(words.at[2]), "r"(words.at[3]), "r"(address) : "memory");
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

DEVICE void global_store_wide(u64 address, u64 value) {
  asm volatile("st.relaxed.gpu.global.u64 [%0], %1;" ::"l"(address), "l"(value) : "memory");
}

DEVICE u64 global_fetch_add_wide(u64 address, u64 amount) {
  u64 before;
  asm volatile("atom.global.add.u64 %0, [%1], %2;" : "=l"(before) : "l"(address), "l"(amount) : "memory");
  return before;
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

DEVICE float max_keeping_nan(float a, float b) {
  float y;
  asm("max.NaN.f32 %0, %1, %2;" : "=f"(y) : "f"(a), "f"(b));
  return y;
}

DEVICE float min_keeping_nan(float a, float b) {
  float y;
  asm("min.NaN.f32 %0, %1, %2;" : "=f"(y) : "f"(a), "f"(b));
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

DEVICE void mbarrier_init(u32 barrier, u32 arrivals) {
  asm volatile("mbarrier.init.shared::cta.b64 [%0], %1;" ::"r"(barrier), "r"(arrivals) : "memory");
}

DEVICE void mbarrier_arrive_if(bool wanted, u32 barrier) {
  asm volatile("{ .reg .pred p; setp.ne.u32 p, %1, 0; @p mbarrier.arrive.shared::cta.b64 _, [%0]; }"
               ::"r"(barrier), "r"((u32)wanted) : "memory");
}

DEVICE void mbarrier_arrive_expecting(u32 barrier, u32 bytes) {
  asm volatile("mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], %1;" ::"r"(barrier), "r"(bytes) : "memory");
}

DEVICE void mbarrier_wait(u32 barrier, u32 parity) {
  asm volatile("{ .reg .pred done; RETRY: mbarrier.try_wait.parity.shared::cta.b64 done, [%0], %1; @!done bra RETRY; }"
               ::"r"(barrier), "r"(parity) : "memory");
}

// Shows this thread's writes to shared memory to TMA and wgmma.
DEVICE void fence_async_proxy() { asm volatile("fence.proxy.async.shared::cta;" ::: "memory"); }

DEVICE void tma_load(u32 to, u32 barrier, const TensorMap &map, int column, int row, int head, int batch) {
  asm volatile("cp.async.bulk.tensor.4d.shared::cluster.global.mbarrier::complete_tx::bytes"
               " [%0], [%2, {%3, %4, %5, %6}], [%1];"
               ::"r"(to), "r"(barrier), "l"(&map), "r"(column), "r"(row), "r"(head), "r"(batch) : "memory");
}

DEVICE void tma_prefetch(const TensorMap &map, int column, int row, int head, int batch) {
  asm volatile("cp.async.bulk.prefetch.tensor.4d.L2.global [%0, {%1, %2, %3, %4}];"
               ::"l"(&map), "r"(column), "r"(row), "r"(head), "r"(batch) : "memory");
}

DEVICE void prefetch_tensor_map(const TensorMap &map) {
  asm volatile("prefetch.tensormap [%0];" ::"l"(&map) : "memory");
}

// By one whole warp. It takes all 512 columns, whose address can then only be 0, and writes that to `slot`.
DEVICE void tensor_allocate(u32 slot) {
  asm volatile("tcgen05.alloc.cta_group::1.sync.aligned.shared::cta.b32 [%0], 512;"
               "tcgen05.relinquish_alloc_permit.cta_group::1.sync.aligned;" ::"r"(slot) : "memory");
}

DEVICE void tensor_free() { asm volatile("tcgen05.dealloc.cta_group::1.sync.aligned.b32 %0, 512;" ::"r"(0) : "memory"); }

DEVICE void tensor_fence_before_sync() { asm volatile("tcgen05.fence::before_thread_sync;" ::: "memory"); }

DEVICE void tensor_fence_after_sync() { asm volatile("tcgen05.fence::after_thread_sync;" ::: "memory"); }

DEVICE void tensor_await_loads() { asm volatile("tcgen05.wait::ld.sync.aligned;" ::: "memory"); }

DEVICE void tensor_await_stores() { asm volatile("tcgen05.wait::st.sync.aligned;" ::: "memory"); }

// Arrives at the barrier once all of this thread's earlier MMAs are done.
DEVICE void tensor_commit(u32 barrier) {
  asm volatile("tcgen05.commit.cta_group::1.mbarrier::arrive::one.shared::cluster.b64 [%0];" ::"r"(barrier) : "memory");
}

// d = a b + (accumulate ? d : 0), by one thread. An operand is a descriptor, or an address in tensor memory.
template <Format FORMAT>
DEVICE void tensor_mma(u32 d, u64 a, u64 b, u32 instruction, bool accumulate) {
  if constexpr (FORMAT == E4M3)
    asm volatile("{ .reg .pred p; setp.ne.u32 p, %4, 0; tcgen05.mma.cta_group::1.kind::f8f6f4 [%0], %1, %2, %3, p; }"
                 ::"r"(d), "l"(a), "l"(b), "r"(instruction), "r"((u32)accumulate) : "memory");
  else
    asm volatile("{ .reg .pred p; setp.ne.u32 p, %4, 0; tcgen05.mma.cta_group::1.kind::f16 [%0], %1, %2, %3, p; }"
                 ::"r"(d), "l"(a), "l"(b), "r"(instruction), "r"((u32)accumulate) : "memory");
}
template <Format FORMAT>
DEVICE void tensor_mma(u32 d, u32 a, u64 b, u32 instruction, bool accumulate) {
  if constexpr (FORMAT == E4M3)
    asm volatile("{ .reg .pred p; setp.ne.u32 p, %4, 0; tcgen05.mma.cta_group::1.kind::f8f6f4 [%0], [%1], %2, %3, p; }"
                 ::"r"(d), "r"(a), "l"(b), "r"(instruction), "r"((u32)accumulate) : "memory");
  else
    asm volatile("{ .reg .pred p; setp.ne.u32 p, %4, 0; tcgen05.mma.cta_group::1.kind::f16 [%0], [%1], %2, %3, p; }"
                 ::"r"(d), "r"(a), "l"(b), "r"(instruction), "r"((u32)accumulate) : "memory");
}

// A thread has a lane, and COUNT of its columns.
template <int COUNT>
DEVICE void tensor_load_rows(u32 address, float *values) {
  static_assert(COUNT % 8 == 0);
  constexpr int DONE = COUNT < 32 ? 8 : 32;
  if constexpr (DONE == 8)
    asm volatile("tcgen05.ld.sync.aligned.32x32b.x8.b32 "
                 "{%0, %1, %2, %3, %4, %5, %6, %7}, [%8];"
                 : "=f"(values[0]), "=f"(values[1]), "=f"(values[2]), "=f"(values[3]), "=f"(values[4]), "=f"(values[5]),
                   "=f"(values[6]), "=f"(values[7]) : "r"(address) : "memory");
  else
    asm volatile("tcgen05.ld.sync.aligned.32x32b.x32.b32 "
                 "{%0, %1, %2, %3, %4, %5, %6, %7, %8, %9, %10, %11, %12, %13, %14, %15,"
                 "%16, %17, %18, %19, %20, %21, %22, %23, %24, %25, %26, %27, %28, %29, %30, %31}, [%32];"
                 : "=f"(values[0]), "=f"(values[1]), "=f"(values[2]), "=f"(values[3]), "=f"(values[4]), "=f"(values[5]),
                   "=f"(values[6]), "=f"(values[7]), "=f"(values[8]), "=f"(values[9]), "=f"(values[10]), "=f"(values[11]),
                   "=f"(values[12]), "=f"(values[13]), "=f"(values[14]), "=f"(values[15]), "=f"(values[16]), "=f"(values[17]),
                   "=f"(values[18]), "=f"(values[19]), "=f"(values[20]), "=f"(values[21]), "=f"(values[22]), "=f"(values[23]),
                   "=f"(values[24]), "=f"(values[25]), "=f"(values[26]), "=f"(values[27]), "=f"(values[28]), "=f"(values[29]),
                   "=f"(values[30]), "=f"(values[31]) : "r"(address) : "memory");
  if constexpr (COUNT > DONE) tensor_load_rows<COUNT - DONE>(address + DONE, values + DONE);
}

template <int COUNT>
DEVICE void tensor_store_rows(u32 address, const float *values) {
  static_assert(COUNT % 8 == 0);
  constexpr int DONE = COUNT < 16 ? 8 : 16;
  if constexpr (DONE == 8)
    asm volatile("tcgen05.st.sync.aligned.32x32b.x8.b32 "
                 "[%8], {%0, %1, %2, %3, %4, %5, %6, %7};"
                 ::"f"(values[0]), "f"(values[1]), "f"(values[2]), "f"(values[3]), "f"(values[4]), "f"(values[5]),
                   "f"(values[6]), "f"(values[7]), "r"(address) : "memory");
  else
    asm volatile("tcgen05.st.sync.aligned.32x32b.x16.b32 "
                 "[%16], {%0, %1, %2, %3, %4, %5, %6, %7, %8, %9, %10, %11, %12, %13, %14, %15};"
                 ::"f"(values[0]), "f"(values[1]), "f"(values[2]), "f"(values[3]), "f"(values[4]), "f"(values[5]),
                   "f"(values[6]), "f"(values[7]), "f"(values[8]), "f"(values[9]), "f"(values[10]), "f"(values[11]),
                   "f"(values[12]), "f"(values[13]), "f"(values[14]), "f"(values[15]), "r"(address) : "memory");
  if constexpr (COUNT > DONE) tensor_store_rows<COUNT - DONE>(address + DONE, values + DONE);
}
template <int COUNT>
DEVICE void tensor_store_rows(u32 address, const u32 *values) {
  static_assert(COUNT % 8 == 0);
  constexpr int DONE = COUNT < 16 ? 8 : 16;
  if constexpr (DONE == 8)
    asm volatile("tcgen05.st.sync.aligned.32x32b.x8.b32 "
                 "[%8], {%0, %1, %2, %3, %4, %5, %6, %7};"
                 ::"r"(values[0]), "r"(values[1]), "r"(values[2]), "r"(values[3]), "r"(values[4]), "r"(values[5]),
                   "r"(values[6]), "r"(values[7]), "r"(address) : "memory");
  else
    asm volatile("tcgen05.st.sync.aligned.32x32b.x16.b32 "
                 "[%16], {%0, %1, %2, %3, %4, %5, %6, %7, %8, %9, %10, %11, %12, %13, %14, %15};"
                 ::"r"(values[0]), "r"(values[1]), "r"(values[2]), "r"(values[3]), "r"(values[4]), "r"(values[5]),
                   "r"(values[6]), "r"(values[7]), "r"(values[8]), "r"(values[9]), "r"(values[10]), "r"(values[11]),
                   "r"(values[12]), "r"(values[13]), "r"(values[14]), "r"(values[15]), "r"(address) : "memory");
  if constexpr (COUNT > DONE) tensor_store_rows<COUNT - DONE>(address + DONE, values + DONE);
}

// One instruction for two numbers.
DEVICE Pair fma_pairs(Pair a, Pair b, Pair c) {
  asm("{ .reg .b64 a, b, c; mov.b64 a, {%0, %1}; mov.b64 b, {%2, %3}; mov.b64 c, {%4, %5};"
      "fma.rn.f32x2 a, a, b, c; mov.b64 {%0, %1}, a; }"
      : "+f"(a.low), "+f"(a.high) : "f"(b.low), "f"(b.high), "f"(c.low), "f"(c.high));
  return a;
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
  let_next_kernel_start();
  await_previous_kernel();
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

// ---- The layout of tensor memory: a thread holds one whole row ----

struct OneRow {
  static constexpr int WARP_ROWS = 32;
  static constexpr int ROWS = 1, LANES = 1;

  static DEVICE constexpr int row_of(int) { return 0; }
  static DEVICE constexpr int column_of(int i) { return i; }
  static DEVICE constexpr int index_of(int, int column) { return column; }
  static DEVICE constexpr int rank_in_row(int i) { return i; }
  static DEVICE constexpr int row_gap(int) { return 0; }
  static DEVICE int lane_row(int) { return lane_index(); }
  static DEVICE int lane_column() { return 0; }

  static DEVICE float row_max(float value) { return value; }
  static DEVICE float row_sum(float value) { return value; }

  static DEVICE constexpr int row_of_word(int) { return 0; }
  static DEVICE u32 pack(const float *values, int word) {
    return pack_pair<FORMAT>(values[2 * word], values[2 * word + 1]);
  }
};

DEVICE Pair both(float value) { return {value, value}; }

// ---- Fragments: a warp's share of a tile, in registers ----

using Layout = OneRow;  // of this kernel's scores and sums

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

constexpr int BLOCK_M = 256;  // query rows in a block
constexpr int BLOCK_N = 128;  // keys in a tile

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
  int diagonal;
};

DEVICE Sequence sequence_of(const Params &params, Block block) {
  const int q_length = params.q_length, kv_length = params.kv_length, position = params.position;
  Sequence sequence = {q_length, kv_length, position};
  sequence.diagonal = params.diagonal;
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
  row = token_of(params, row);
  [[maybe_unused]] const int position = row + sequence.position;
  int limit = sequence.kv_length;
  limit = min(int(row + 1 + sequence.diagonal), limit);
  return max(limit, 0);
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

  // Longest blocks first, within groups of heads whose K and V fit in L2 together. Groups are counted
  // from the end, so that the last one is full and has short blocks to level the finish with.
  static DEVICE HeadAndStart order(const Params &params, u32 index, u32 heads, int q_length, int kv_length) {
    constexpr u32 KEYS_IN_L2 = (16 << 20) / (2 * (HEAD_DIM + VALUE_DIM));
    const u32 per_head = blocks_in(params, q_length), from_end = per_head * heads - 1 - index;
    const u32 kv_heads_in_l2 = max(KEYS_IN_L2 / max(kv_length, BLOCK_N), 1u);
    const u32 full_group = min((u64)kv_heads_in_l2 * ((u32)block_heads(params) / params.kv_heads), (u64)heads);
    const u32 heads_after = from_end / (full_group * per_head) * full_group;
    const u32 group = min(full_group, heads - heads_after), within = from_end - heads_after * per_head;
    return {heads - 1 - heads_after - within % group, within / group * BLOCK_M};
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

// What another call has written into the counts and lists could be endless.
DEVICE u32 trusted_count(const Params &params) {
  const u32 count = item_count(params);
  return count;
}

// A counter in the workspace, which starts at the call's number. A draw adds 1 to its lower half and that number to its
// upper half, so a draw by any other call spoils it for good.
struct Counter {
  static constexpr u32 SPOILED = ~0u;
  const u64 address;

  DEVICE void open(const Params &params) const { global_store_wide(address, params.call); }
  DEVICE void close() const { global_store_wide(address, 0); }

  DEVICE u32 draw(const Params &params) const {
    const u64 drawn = global_fetch_add_wide(address, params.call << 32 | 1) - params.call;
    return drawn >> 32 == (u32)drawn * (u32)params.call ? drawn : SPOILED;
  }
};

// The first item is the CTA's own; the rest come from a counter in the workspace. That may hold anything, so CTA 0
// opens it, and the last draw closes it again. A kernel to zero it would cost a launch.
// If it is spoiled, CTAs do without it: each computes every item that is its own in a round of the grid.
struct Deal {
  static constexpr u32 NO_NUMBER = ~0u, ATTEMPTS = 1024;  // CTA 0 opens the counter long before those are used up
  int index = -1;
  bool has_counter = true;

  static DEVICE u32 draw_number(const Params &params, u32 count) {
    ROLLED for (u32 attempt = 0; attempt < ATTEMPTS; attempt++) {
      const u32 drawn = Counter{params.workspace}.draw(params);
      if (drawn < count) return drawn;
    }
    return NO_NUMBER;
  }

  DEVICE bool draw(const Params &params) {
    const int count = trusted_count(params);
    if (index < 0) {
      index = cta_index();
      if (index == 0 && count > cta_count()) Counter{params.workspace}.open(params);
    } else if (count <= cta_count()) {
      index = count;
    } else if (index < count && has_counter) {
      const u32 number = draw_number(params, count);  // one draw follows each item
      has_counter = number != NO_NUMBER;
      if (number >= count - 1) Counter{params.workspace}.close();
      index = cta_count() + (has_counter ? number : cta_index());
    } else if (index < count) {
      index += cta_count();
    }
    return index < count;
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

// 2^x on the FMA pipe, to 1e-4: a cubic in the fraction, times a power of two built from the rest.
constexpr float ROUNDER = 0x1.8p23f + 127;  // adding it leaves the biased exponent in the low bits
constexpr float CUBIC = 0.0550089f, SQUARE = 0.2422110f, LINEAR = 0.6932829f;

DEVICE float within_exponents(float x) {
  x = max_keeping_nan(x, -127.f);
  return min_keeping_nan(x, 128.f);
}

DEVICE float power_in(float whole) { return bits_to_float(float_to_bits(whole) << 23); }

struct Exp {
  static constexpr int CUBICS = 1;  // of every 8 exponentials

  static DEVICE Pair of(Pair x, int index) {
    if (index * CUBICS % 8 >= CUBICS) return {fast_exp2(x.low), fast_exp2(x.high)};
    x = {within_exponents(x.low), within_exponents(x.high)};
    const Pair whole = fma_pairs(x, both(1.f), both(ROUNDER));
    const Pair fraction = fma_pairs(x, both(1.f), fma_pairs(whole, both(-1.f), both(ROUNDER)));
    const Pair inner = fma_pairs(fma_pairs(both(CUBIC), fraction, both(SQUARE)), fraction, both(LINEAR));
    return fma_pairs(fma_pairs(inner, fraction, both(1.f)), {power_in(whole.low), power_in(whole.high)}, both(0.f));
  }
};

// No arithmetic goes to the tensor cores in TF32.
struct Share {
  int eighths = 0;

  DEVICE bool takes(int) const { return false; }
  static DEVICE void multiply_add(float *, float, PerRow) {}
  template <class Tile> static DEVICE void scale(Tile &tile, Decay decay) { tile.scale(decay.factor); }
};

// The tensor cores add up the rounded weights, as their product with ones. It lies in the output, and decays with it.
struct Sum : AnySum {
  DEVICE float total(int, float from_product) const { return from_product; }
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

// Keeps the top that the edge tiles left. held() tells afterwards whether that was safe.
struct Max : AnyMax {
  DEVICE Decay steady(const Params &params, Scores &, Sum &, PerRow &shift) { return shift = shifts(params), Decay{}; }

  DEVICE bool held(const Params &params, float row_sum, int r) const {
    return (row_sum < 0x1p100f) & !is_huge(shift_for(params, origin(r)));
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
      UNROLL for (int i = 0; i < 4 && !SKIPS; i += 2) {
        const Pair scaled = fma_pairs({x[i], x[i + 1]}, both(params.scale_log2 * gain.at[0]), both(-shift.at[0]));
        const Pair weights = Exp::of(scaled, (first + i) / 2);
        x[i] = weights.low, x[i + 1] = weights.high;
      }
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

constexpr int SUM_COLUMN = 128;  // the eight columns from here on each hold the row sum
constexpr u32 ONES = 0x3f803f80;

// ---- Tensor memory: 128 lanes of 512 columns. A warp reaches the 32 lanes of its own quarter ----

DEVICE u32 tensor_address(int lane, u32 column) { return lane << 16 | column; }

// The next user of some cells may be another warp, or an MMA. Barriers alone do not order those.
DEVICE void await_cells(u32 barrier, u32 parity) {
  mbarrier_wait(barrier, parity);
  tensor_fence_after_sync();
}

DEVICE void pass_cells_on(u32 barrier, u32 arrivals = 1) {
  tensor_fence_before_sync();
  warp_sync();
  mbarrier_arrive_if(lane_index() < arrivals, barrier);
}

// Every thread calls it.
DEVICE void open_tensor_memory(bool allocates) {
  if (allocates) tensor_allocate(shared_base() + 219608);
  fence_async_proxy(), tensor_fence_before_sync();
  cta_sync();
  tensor_fence_after_sync();
}

// The threads that use it last call this.
DEVICE void close_tensor_memory(bool allocated, u32 threads) {
  tensor_fence_before_sync();
  barrier_sync(1, threads);
  tensor_fence_after_sync();
  if (allocated) tensor_free();
}

// A warp's rows stay in tensor memory, and pass through its registers a piece at a time.
struct Output : Layout {
  u32 address;
  bool has_keys;     // otherwise nothing was written there, and it counts as zeros
  float unit = 1.f;  // what the values have yet to be multiplied by

  static constexpr int WIDTH = 16;
  using Piece = Fragment<WIDTH>;

  template <int COLUMNS> DEVICE Piece load(int first_column) const {
    Piece piece = {};
    if (has_keys) tensor_load_rows<COLUMNS>(address + first_column, piece.at), tensor_await_loads();
    pin(piece.at);
    return piece;
  }

  // Calls visit(first_column, columns, piece).
  template <class Visit> DEVICE void each_piece(Visit visit) const {
    constexpr int REST = BLOCK_COLUMNS % WIDTH;
    ROLLED for (int first = 0; first < BLOCK_COLUMNS - REST; first += WIDTH) visit(first, WIDTH, load<WIDTH>(first));
    if constexpr (REST > 0) visit(BLOCK_COLUMNS - REST, REST, load<8>(BLOCK_COLUMNS - REST));
  }

  DEVICE float product_with_ones(int) const { return load<8>(SUM_COLUMN).at[0]; }

  DEVICE void scale(float of_values, float of_sum) const {
    const auto put = [&](int first, int columns, Piece piece, float factor) {
      piece.scale(PerRow::all(factor));
      UNROLL for (int i = 0; i < columns; i += 8) tensor_store_rows<8>(address + first + i, piece.at + i);
    };
    each_piece([&](int first, int columns, Piece piece) { put(first, columns, piece, of_values); });
    put(SUM_COLUMN, 8, load<8>(SUM_COLUMN), of_sum);
    tensor_await_stores();
  }

  // In float32. Returns a number that is finite unless the row overflowed.
  DEVICE float store_whole(bool exists, u64 to, float factor) const {
    float probe = 0.f;
    each_piece([&](int first, int columns, Piece piece) {
      UNROLL for (int i = 0; i < columns; i += 4) {
        Words four;
        UNROLL for (int j = 0; j < 4; j++)
          four.at[j] = float_to_bits(piece.at[i + j] * factor), probe = fmaf(piece.at[i + j], 0.f, probe);
        global_store_if(exists, to + 4 * (first + i), four);
      }
    });
    return probe;
  }
};

// The two warpgroups' rows leave one after the other.
DEVICE u32 output_staging(Block rows) { return shared_base() + 198656 + (u32)rows.row % 128 * 128; }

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

DEVICE const TensorMap &q_map(const Params &params) { return params.q_map; }
DEVICE const TensorMap &k_map(const Params &params) { return params.k_map; }
DEVICE const TensorMap &v_map(const Params &params) { return params.v_map; }

// Brings a box of `size` rows as far as L2.
DEVICE void prefetch_box(const TensorMap &map, Run from, int, int column) {
  tma_prefetch(map, column, from.row, from.head, from.batch);
}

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

// Scales, rounds and writes a warp's rows. Returns a number that is finite unless they overflowed.
DEVICE float store_output(const Params &params, Block rows, const Output &output, float factor) {
  const Writer writer = {params, rows};
  float probe = 0.f;
  output.each_piece([&](int first, int columns, Output::Piece piece) {
    piece.scale(PerRow::all(factor));
    if (first % 64 == 0) writer.begin(first);
    UNROLL for (int i = 0; i < columns; i += 8) {
      const float *x = piece.at + i;
      Words pairs;
      UNROLL for (int j = 0; j < 4; j++)
        pairs.at[j] = pack_pair<FORMAT>(x[2 * j], x[2 * j + 1]), probe = fmaf(x[2 * j], x[2 * j + 1], probe);
      shared_store(writer.buffer() + swizzled(lane_index(), (first + i) % 64 / 8), pairs);
      if (!params.out_residual) continue;
      const u64 to = residual_address(params, query_place(params, query_at(params, rows, lane_index())), 0);
      const u64 residuals = residuals_of({{x[0], x[1], x[2], x[3]}}) | u64(residuals_of({{x[4], x[5], x[6], x[7]}})) << 32;
      global_store_eight_if(row_exists(params, rows, lane_index()), to + first + i, residuals);
    }
    if ((first + columns) % 64 == 0 || first + columns == BLOCK_COLUMNS) writer.send(first / 64 * 64);
  });
  return probe;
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
    probe = store_output(params, rows, output, factor.at[0]);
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

// ---- Pipeline: the rings in shared memory, and the barriers that pass tensor memory from role to role ----

constexpr int GROUPS = 2, GROUP_ROWS = 128, THREADS = 512;
constexpr int CONSUMER_WARPS = 1;  // the issuer alone frees a tile

// One party's position in a ring. Each stage has a barrier for "full" and one for "free".
template <int STAGES, u32 BARRIERS> struct Ring {
  static constexpr u32 SIZE = STAGES;
  u32 stage = 0, lap = 0;
  u32 which = 0;  // of several such rings, which lie one after another

  DEVICE u32 full() const { return shared_base() + BARRIERS + 16 * STAGES * which + 8 * stage; }
  DEVICE u32 free() const { return full() + 8 * STAGES; }
  DEVICE void await_full() const { mbarrier_wait(full(), lap); }
  DEVICE void await_free() const { mbarrier_wait(free(), lap ^ 1); }
  DEVICE void advance() {
    if (++stage == STAGES) stage = 0, lap ^= 1;
  }
  // Every warp that uses a ring releases every stage.
  DEVICE void release() {
    mbarrier_arrive_if(lane_index() == 0, free());
    advance();
  }
  // For a ring that whole warps fill.
  DEVICE void publish() {
    warp_sync();
    mbarrier_arrive_if(lane_index() == 0, full());
    advance();
  }
  DEVICE void init(u32 users = CONSUMER_WARPS, u32 fillers = 1) {
    UNROLL for (int i = 0; i < STAGES; i++, advance()) mbarrier_init(full(), fillers), mbarrier_init(free(), users);
  }
};

DEVICE void fence_gathered_tiles(const Params &) {}

// What must be done to an e4m3 tile between its landing and its use.
enum Reformat { AS_IS, TRANSPOSE, WIDEN };

// A ring of tiles, each made of chunks of ROWS rows by 128 bytes, and followed by PADDING bytes.
template <int STAGES, u32 BARRIERS, u32 FIRST, int ROWS, int CHUNKS, bool INTERLEAVED = false,
          Reformat REFORMAT = AS_IS, u32 PADDING = 0>
struct TileRing : Ring<STAGES, BARRIERS> {
  static constexpr u32 BOX_BYTES = ROWS * 128, CHUNK_BYTES = REFORMAT == TRANSPOSE ? 128 * 128 : BOX_BYTES;
  static constexpr u32 STAGE_GAP = (INTERLEAVED ? 1 : CHUNKS) * CHUNK_BYTES + PADDING;
  static constexpr u32 CHUNK_GAP = INTERLEAVED ? STAGES * CHUNK_BYTES : CHUNK_BYTES;
  // A chunk that will be widened lands in the first of the two that it becomes.
  static constexpr int SPREAD = REFORMAT == WIDEN ? 2 : 1, BOXES = (CHUNKS + SPREAD - 1) / SPREAD;

  DEVICE u32 tile() const { return shared_base() + FIRST + (STAGES * this->which + this->stage) * STAGE_GAP; }
  DEVICE u32 landed() const { return this->full() + (REFORMAT == AS_IS ? 0 : 16 * STAGES); }

  // Maps count columns of two bytes.
  DEVICE void send_boxes(const TensorMap &map, Place from, int down, int column) const {
    UNROLL for (int box = 0; box < BOXES; box++)
      tma_load(tile() + box * SPREAD * CHUNK_GAP + down * 128, landed(), map, column / SPREAD + 64 * box,
               from.row, from.head, from.batch);
  }
  DEVICE void send(const TensorMap &map, Run from, int column) const { send_boxes(map, from, 0, column); }

  // The barrier also waits for `more_bytes`, which the caller sends.
  template <class Map> DEVICE void load(const Map &map, Run from, int column = 0, u32 more_bytes = 0) {
    this->await_free();
    mbarrier_arrive_expecting(landed(), BOXES * BOX_BYTES + more_bytes);
    send(map, from, column);
    this->advance();
  }

  DEVICE void skip() {
    this->await_full();
    warp_sync();
    this->release();
  }
};

constexpr int Q_RINGS = 2, Q_ROWS = BLOCK_M / Q_RINGS;
using QRing = TileRing<1, 219328, 0, Q_ROWS, 2>;
using KRing = TileRing<2, 219360, 65536, BLOCK_N, 2>;
using VRing = TileRing<2, 219392, 131072, BLOCK_N, 2>;

// Each warpgroup has its own, but their scores share columns. So there is one barrier for those being taken.
using ScoreRing = Ring<1, 219424>;
using TakenRing = Ring<1, 219456>;
// Full once the weights are stored and the output is corrected, and free once P V is done.
using WeightRing = Ring<1, 219472>;

DEVICE u32 scores_column(int group) { return 288 + 64 * group; }
DEVICE u32 weights_column(int group) { return 288 + 128 * group; }
DEVICE u32 output_column(int group) { return 0 + 144 * group; }

constexpr bool WEIGHTS_ARE_APART = false;
constexpr bool CORRECTS_STEADY_TILES = false;

// Three numbers for each row, from a softmax warpgroup to the correction warps.
struct MessageRing : Ring<1, 219504> {
  DEVICE u32 slot() const { return shared_base() + 215040 + 16 * (GROUP_ROWS * which + thread_index() % 128); }

  DEVICE void send(Four message) {
    await_free();
    Words words;
    UNROLL for (int i = 0; i < 4; i++) words.at[i] = float_to_bits(message.at[i]);
    shared_store(slot(), words);
    publish();
  }

  DEVICE Four receive() {
    await_full();
    const Words words = shared_load(slot());
    warp_sync();
    release();
    return {{bits_to_float(words.at[0]), bits_to_float(words.at[1]), bits_to_float(words.at[2])}};
  }
};

// A work item tells the CTA what to do next. PAUSE and STOP carry a block past the last row, which has no keys.
// STOP's head is 1 if the call has lost its workspace.
enum Order : int { COMPUTE, COMPUTE_EXACTLY, PAUSE, STOP };
struct WorkItem {
  Block block;
  int order;
};

constexpr int QUEUE_SLOTS = 4;
struct WorkQueue : Ring<QUEUE_SLOTS, 219536> {
  DEVICE u32 slot() const { return shared_base() + 219136 + 48 * stage; }
  DEVICE u32 failure_flag() const { return slot() + 32; }
  DEVICE WorkItem read() const {
    WorkItem item;
    Words words;
    words = shared_load(slot() + 0);
    item.block.batch = words.at[0];
    item.block.head = words.at[1];
    item.block.row = words.at[2];
    item.order = words.at[3];
    return item;
  }
  // These two are for a whole warp.
  DEVICE WorkItem look() const {
    await_full();
    const WorkItem item = read();
    return {warp_uniform(item.block), warp_uniform(item.order)};
  }
  DEVICE WorkItem take() {
    const WorkItem item = look();
    return release(), item;
  }
  DEVICE void post(WorkItem item) {
    shared_store(slot() + 0,
                 {{(u32)item.block.batch, (u32)item.block.head, (u32)item.block.row, (u32)item.order}});
    mbarrier_arrive_if(true, full());
    advance();
  }
};

// Calls visit(block, tiles) for each item. A whole warp does so.
template <bool RELEASES = true, class Visit> DEVICE void each_item(const Params &params, Visit visit) {
  ROLLED for (WorkQueue queue;; warp_sync()) {
    const WorkItem item = queue.look();
    RELEASES ? queue.release() : queue.advance();
    if (item.order == STOP) return;
    visit(item.block, key_tiles(params, item.block, BLOCK_M).count);
  }
}

// The K and V loader asks for each item just in time, so that no CTA hoards work.
DEVICE u32 work_wanted() { return shared_base() + 219600; }

// A warpgroup's tiles. A block that is done again has no steady ones.
DEVICE TileRange tiles_of_group(const Params &params, Block block, int order, int group) {
  TileRange tiles = key_tiles(params, block.down(GROUP_ROWS * group), GROUP_ROWS);
  if (MAY_FAIL && order == COMPUTE_EXACTLY) tiles.steady = 0;
  return tiles;
}

DEVICE u32 ones_block() { return shared_base() + 196608; }

DEVICE void init_shared_memory() {
  if (thread_index() == 0) {
    for (QRing q; q.which < Q_RINGS; q.which++) q.init(GROUPS / Q_RINGS);
    KRing().init(), VRing().init(), TakenRing().init(4);
    for (u32 group = 0; group < GROUPS; group++)
      ScoreRing{0, 0, group}.init(), WeightRing{0, 0, group}.init(1, 8), MessageRing{0, 0, group}.init(4, 4);
    WorkQueue().init(4 * GROUPS + 4 + 1);
    mbarrier_init(work_wanted(), 1);
    for (WorkQueue queue; MAY_FAIL && queue.lap == 0; queue.advance()) shared_store_word(queue.failure_flag(), 0);
  }
  if (16 * thread_index() < 2048) shared_store(ones_block() + 16 * thread_index(), {{ONES, ONES, ONES, ONES}});
}

// ---- Poster: a producer warp posts work items, and loads Q ----

struct Poster {
  Scheduler scheduler;
  WorkQueue queue;
  int pauses = 0;

  DEVICE WorkItem post_next(const Params &params) {
    mbarrier_wait(work_wanted(), ~queue.stage & 1);
    queue.await_free();
    WorkItem item = {{0, 0, int(params.q_length * rows_per_token(params))}, STOP};
    // A block whose frozen maximum failed is posted again. Until every slot has come back clean, one may yet.
    if (MAY_FAIL && shared_load_word(queue.failure_flag())) {
      shared_store_word(queue.failure_flag(), 0);
      item = {queue.read().block, COMPUTE_EXACTLY};
    } else if (scheduler.next(params, item.block)) {
      item.order = COMPUTE;
    } else if (MAY_FAIL && pauses < QUEUE_SLOTS - 1) {
      item.order = PAUSE;
    }
    pauses = item.order == PAUSE ? pauses + 1 : 0;
    queue.post(item);
    return item;
  }
};

DEVICE void load_queries(const Params &params, Block block, QRing &q) {
  const Run from = query_place(params, block);
  // Q's buffer is busy until the current block ends. Meanwhile the next can get as far as L2.
  ROLLED for (int down = 0; down < BLOCK_M; down += Q_ROWS)
    UNROLL for (int column = 0; column < 128; column += 64)
      prefetch_box(q_map(params), from.down(down), Q_ROWS, column);
  ROLLED for (int which = 0; which < Q_RINGS; which++) {
    QRing own = q;
    own.which = which;
    own.load(q_map(params), from.down(which * Q_ROWS));
  }
  q.advance();
}

DEVICE void schedule_blocks(const Params &params) {
  Poster poster;
  QRing q;
  stamp_workspace(params);
  ROLLED for (;;) {
    const WorkItem item = poster.post_next(params);
    if (item.order == STOP) break;
    if (key_tiles(params, item.block, BLOCK_M).count > 0) load_queries(params, item.block, q);
  }
  owns_workspace(params);  // the results are right even if not, but the caller should know
}

constexpr int LEAD = 2;  // tiles' worth of time for the scheduler to find the next block

// ---- Loader: another producer loads K and V ----

// K runs one tile ahead of V, across blocks too, because that is the order of their use.
DEVICE void load_keys_and_values(const Params &params) {
  KRing k;
  VRing v;
  Run owed;
  int owed_column = 0;
  bool owes_v = false;
  ROLLED for (WorkQueue queue;; queue.advance()) {
    queue.await_full();
    const WorkItem item = queue.read();
    const int tiles = key_tiles(params, item.block, BLOCK_M).count;
    const int kv_head = kv_head_of(params, item.block.head);
    ROLLED for (int tile = tiles - 1; tile >= 0; tile--) {
      mbarrier_arrive_if(tile == min(tiles - 1, LEAD), work_wanted());
      const auto place = key_place(params, item.block, kv_head, first_key_of(params, item.block, tile));
      const Run keys = place;
      k.load(k_map(params), keys);
      if (owes_v) v.load(v_map(params), owed, owed_column);
      owed = keys, owed_column = first_column_of(item.block), owes_v = true;
    }
    if (tiles > 0) continue;
    if (owes_v) v.load(v_map(params), owed, owed_column);
    owes_v = false;
    if (item.order == STOP) return;
    mbarrier_arrive_if(true, work_wanted());
  }
}

// An operand in shared memory with the 128-byte swizzle. `gap` separates its 64-column chunks.
struct Operand {
  u32 word;

  static DEVICE Operand at(u32 address, u32 gap = 0) { return {(address & 0x3ffff) / 16 + (gap << 12)}; }
  DEVICE u64 descriptor(u32 bytes_on = 0, int gap_change = 0) const {
    constexpr u64 SWIZZLE_128 = 1ull << 62, EIGHT_ROWS_APART = u64(1024 / 16) << 32;
    constexpr u64 VERSION = 1ull << 46;
    return VERSION | SWIZZLE_128 | EIGHT_ROWS_APART | u32(word + bytes_on / 16 + gap_change * 4096);
  }
};

// Where columns 16 x step onward of a K-major tile begin.
template <class Tiles> DEVICE constexpr u32 step_offset(int step) {
  return step / 4 * Tiles::CHUNK_GAP + step % 4 * 32;
}

// In any other tile a step is 16 rows.
[[maybe_unused]] constexpr int STEP_BYTES = 16 * 128;

// ---- Products: one thread issues them, and their sums lie in tensor memory ----

constexpr Format OPERAND_FORMAT = BF16;

// What an MMA is told of its types and its shape. The sums are float32.
DEVICE constexpr u32 instruction_for(Format format, u32 rows, u32 columns, Major a, Major b) {
  const u32 type = format == BF16;
  return 1 << 4 | type << 7 | type << 10 | (a != K_MAJOR) << 15 | (b != K_MAJOR) << 16 | columns / 8 << 17 |
         rows / 16 << 24;
}

// A step is 32 bytes of the depth: that much of each row of a K-major tile, and otherwise 16 or 32 whole rows.
constexpr u32 ROWS_STEP_BYTES = OPERAND_FORMAT == E4M3 ? 2 * STEP_BYTES : STEP_BYTES;

template <class Tiles> struct KMajor {
  static constexpr Major MAJOR = K_MAJOR;
  const u32 address;

  DEVICE u64 at(int step) const { return Operand::at(address, 16).descriptor(step_offset<Tiles>(step)); }
};

// `gap` leads to its second chunk. If `stays`, that chunk is the same at every step.
struct Transposed {
  static constexpr Major MAJOR = N_MAJOR;
  const u32 address, gap;
  const bool stays = false;

  DEVICE u64 at(int step) const {
    return Operand::at(address, gap).descriptor(step * ROWS_STEP_BYTES, stays ? -step * ROWS_STEP_BYTES : 0);
  }
};

struct InTensorMemory {
  static constexpr Major MAJOR = K_MAJOR;
  const u32 column;

  DEVICE u32 at(int step) const { return column + 8 * step; }
};

template <int STEPS, class A, class B>
DEVICE void issue_product(u32 sums, u32 rows, u32 columns, A a, B b, bool accumulate) {
  const u32 instruction = instruction_for(OPERAND_FORMAT, rows, columns, A::MAJOR, B::MAJOR);
  UNROLL for (int step = 0; step < STEPS; step++)
    tensor_mma<OPERAND_FORMAT>(sums, a.at(step), b.at(step), instruction, accumulate || step > 0);
}

// ---- Issuer: one warp issues every product. The warpgroups alternate, and P V runs a tile behind, across blocks too ----

DEVICE void issue_output(int group, const VRing &v, bool accumulate) {
  constexpr int STEPS = BLOCK_N * 128 / ROWS_STEP_BYTES, PLAIN = 64;
  const InTensorMemory weights = {weights_column(group)};
  if (PLAIN > 0)
    issue_product<STEPS>(output_column(group), GROUP_ROWS, PLAIN, weights, Transposed{v.tile(), VRing::CHUNK_GAP}, accumulate);
  // The gap after V's last chunk leads to the ones, so the row sum comes with the product.
  const u32 last_chunk = v.tile() + 1 * VRing::CHUNK_GAP;
  issue_product<STEPS>(output_column(group) + PLAIN, GROUP_ROWS, 144 - PLAIN, weights,
                       Transposed{last_chunk, ones_block() - last_chunk, true}, accumulate);
}

struct Issuer {
  struct Group {
    QRing q;
    ScoreRing scores;
    WeightRing weights;
    int tiles = 0;
    bool owes = false, accumulates = false;  // of the P V for the tile before
  };

  const Params &params;
  KRing k;
  VRing v;
  TakenRing taken;
  Group groups[GROUPS];
  bool holds_v = false;

  DEVICE Issuer(const Params &params) : params(params) {
    UNROLL for (int g = 0; g < GROUPS; g++) groups[g].q.which = g % Q_RINGS, groups[g].scores.which = groups[g].weights.which = g;
  }

  // Even rows that see no key of the block free their Q.
  DEVICE void multiply_keys(int g, int tile) {
    Group &group = groups[g];
    const bool sees_tile = tile < group.tiles;
    group.q.await_full(), k.await_full(), fence_gathered_tiles(params);
    if (sees_tile) await_cells(taken.free(), taken.lap ^ 1), taken.advance();
    if (elect_one()) {
      const KMajor<QRing> rows = {group.q.tile() + g / Q_RINGS * GROUP_ROWS * 128};
      if (sees_tile) {
        issue_product<8>(scores_column(g), GROUP_ROWS, BLOCK_N, rows, KMajor<KRing>{k.tile()}, false);
        tensor_commit(group.scores.full());
      }
      if (tile == 0) tensor_commit(group.q.free());
      if (g == GROUPS - 1) tensor_commit(k.free());
    }
    if (tile == 0) group.q.advance();
    if (g == GROUPS - 1) k.advance();
  }

  DEVICE void multiply_values(int g) {
    Group &group = groups[g];
    if (group.owes) {
      v.await_full(), fence_gathered_tiles(params);
      await_cells(group.weights.full(), group.weights.lap);
      if (elect_one()) issue_output(g, v, group.accumulates), tensor_commit(group.weights.free());
      group.weights.advance();
    }
    if (g == GROUPS - 1 && holds_v) {
      if (elect_one()) tensor_commit(v.free());
      v.advance();
    }
  }

  DEVICE void step(int tile) {
    UNROLL for (int g = 0; g < GROUPS; g++) {
      if (WEIGHTS_ARE_APART) multiply_keys(g, tile);
      multiply_values(g);
      if (!WEIGHTS_ARE_APART) multiply_keys(g, tile);
      groups[g].owes = tile < groups[g].tiles, groups[g].accumulates = tile + 1 < groups[g].tiles;
    }
    holds_v = true;
  }

  // Ends a block when there is no next tile to overlap it with.
  DEVICE void drain() {
    UNROLL for (int g = 0; g < GROUPS; g++) multiply_values(g), groups[g].owes = false;
    holds_v = false;
  }

  DEVICE void run() {
    ROLLED for (WorkQueue queue;; warp_sync()) {
      const WorkItem item = queue.take();
      const int tiles = key_tiles(params, item.block, BLOCK_M).count;
      UNROLL for (int g = 0; g < GROUPS; g++) groups[g].tiles = tiles_of_group(params, item.block, item.order, g).count;
      if (tiles == 0) drain();
      if (item.order == STOP) break;
      ROLLED for (int tile = tiles - 1; tile >= 0; tile--) step(tile);
    }
    // The last commits must find shared memory still there.
    ROLLED for (u32 stage = 0; stage < VRing::SIZE; stage++) v.await_free(), v.advance();
  }
};

// ---- Softmax warps: a thread turns one row's scores into weights. It never touches the output ----

constexpr bool MAY_THAW = false;  // a tile's decay is then not known until its weights are rounded

// It stands for the output, and collects what the correction warps must do to that.
struct Correction {
  float unit = 1.f, of_values = 1.f, of_sum = 1.f;

  DEVICE void decay(Decay decay) {
    if (decay.needed) of_values *= decay.factor.at[0], of_sum *= decay.factor.at[0];
  }
  DEVICE void scale_values(float factor) { of_values *= factor; }
};

struct SoftmaxWarp {
  const Params &params;
  const int group, lane;  // its first in tensor memory
  ScoreRing score_ring;
  WeightRing weight_ring;
  MessageRing messages;
  Block rows;  // this warp's share of the current block
  Features features;
  Softmax softmax;
  Correction owed;

  DEVICE SoftmaxWarp(const Params &params, int group, int quarter) : params(params), group(group), lane(32 * quarter) {
    score_ring.which = weight_ring.which = messages.which = group;
  }

  template <Step STEP> DEVICE void step(int tile) {
    const Where at = {params, rows, STEP, tile};
    Scores scores;
    Weights weights;
    features.begin_tile(at);
    take_scores(scores);

    features.on_output(at, owed);
    const Decay decay = exponentiate<STEP>(at, features, softmax, scores, [&](Decay early) {
      if (!MAY_THAW) owed.decay(early), ask_for_correction<STEP>();
    });
    round_weights<STEP>(params, softmax, MAY_THAW ? decay : Decay{}, scores, weights, owed);
    if (MAY_THAW) ask_for_correction<STEP>();

    features.on_weights(at, weights);
    give_weights<STEP>(weights);
  }

  DEVICE void take_scores(Scores &scores) {
    await_cells(score_ring.full(), score_ring.lap), score_ring.advance();
    tensor_load_rows<BLOCK_N>(tensor_address(lane, scores_column(group)), scores.at);
    tensor_await_loads(), pin(scores.at);
    pass_cells_on(TakenRing().free());
  }

  template <Step STEP> DEVICE void ask_for_correction() {
    if (STEP == EDGE || (STEP == STEADY && CORRECTS_STEADY_TILES)) messages.send({{owed.of_values, owed.of_sum}});
    owed.of_values = owed.of_sum = 1.f;
  }

  // Where the correction warps take no part, it arrives for them too.
  template <Step STEP> DEVICE void give_weights(const Weights &weights) {
    if (WEIGHTS_ARE_APART) await_cells(weight_ring.free(), weight_ring.lap ^ 1), weight_ring.advance();
    tensor_store_rows<Weights::SIZE>(tensor_address(lane, weights_column(group)), weights.at);
    tensor_await_stores();
    pass_cells_on(weight_ring.full(), STEP == STEADY && !CORRECTS_STEADY_TILES ? 2 : 1);
  }

  DEVICE void run() {
    ROLLED for (WorkQueue queue;; warp_sync()) {
      const WorkItem item = queue.take();
      if (item.order == STOP) return;
      const TileRange tiles = tiles_of_group(params, item.block, item.order, group);
      if (tiles.count == 0) continue;
      rows = item.block.down(GROUP_ROWS * group + lane);
      features.begin_block(params, rows);
      step<FIRST>(tiles.count - 1);
      walk_tiles(params, *this, tiles.count - 2, tiles);
      messages.send({{softmax.max.top.at[0], softmax.sum.total(0, 0.f), owed.unit}});
    }
  }
};

// ---- Correction warps: they rescale both warpgroups' output in tensor memory, and write it out ----

// Its warps branch on votes: the compiler then keeps their state in uniform registers, without which it spills.
struct Corrector {
  struct Group {
    MessageRing messages;
    WeightRing weights;
    TileRange tiles;
  };

  const Params &params;
  const int lane;  // its first in tensor memory
  Group groups[GROUPS];

  DEVICE Corrector(const Params &params, int quarter) : params(params), lane(32 * quarter) {
    UNROLL for (int g = 0; g < GROUPS; g++) groups[g].messages.which = groups[g].weights.which = g;
  }

  // They change places, so that one copy of the code serves both.
  template <class Visit> DEVICE void each_group(Visit visit) {
    ROLLED for (int g = 0; g < GROUPS; g++) {
      visit(groups[0], g);
      const Group visited = groups[0];
      groups[0] = groups[GROUPS - 1], groups[GROUPS - 1] = visited;
    }
  }

  DEVICE Output await_output(const Group &group, int g) const {
    await_cells(group.weights.free(), group.weights.lap ^ 1);
    return {{}, tensor_address(lane, output_column(g)), true};
  }

  // A block's first P V overwrites the output.
  DEVICE void correct(Group &group, int g, int tile) {
    if (tile >= group.tiles.count) return;
    const bool is_steady = tile < group.tiles.steady && tile >= group.tiles.last_steady;
    if (tile < group.tiles.count - 1 && (CORRECTS_STEADY_TILES || !is_steady)) {
      const Four factors = group.messages.receive();
      const Output output = await_output(group, g);
      if (warp_any(factors.at[0] != 1.f || factors.at[1] != 1.f)) output.scale(factors.at[0], factors.at[1]);
      pass_cells_on(group.weights.full());
    }
    group.weights.advance();
  }

  // Returns whether this lane's results can be trusted.
  DEVICE bool finish(Group &group, int g, Block block) {
    const Block rows = block.down(GROUP_ROWS * g + lane);
    Softmax softmax;
    Output output = {};
    if (tiles_of_group(params, block, COMPUTE, g).count > 0) {
      const Four last = group.messages.receive();
      output = await_output(group, g), output.unit = last.at[2];
      softmax.max.top.at[0] = last.at[0], softmax.sum.resume({{last.at[1]}});
    }
    const bool trusted = !row_exists(params, rows, 0) || store_rows(params, rows, softmax, output);
    if (output.has_keys) pass_cells_on(group.weights.full());
    return trusted;
  }

  // Returns whether the call still has its workspace.
  DEVICE bool run() {
    each_group([&](Group &group, int) { pass_cells_on(group.weights.full()); });
    ROLLED for (WorkQueue queue;; queue.release()) {
      const WorkItem item = queue.look();
      if (item.order == STOP) return item.block.head == 0;
      each_group([&](Group &group, int g) { group.tiles = tiles_of_group(params, item.block, item.order, g); });
      ROLLED for (int tile = key_tiles(params, item.block, BLOCK_M).count - 1; tile >= 0; tile--)
        each_group([&](Group &group, int g) { correct(group, g, tile); });
      each_group([&](Group &group, int g) {
        const WorkItem again = queue.look();  // which saves holding it in registers
        const bool failed = warp_any(!finish(group, g, again.block));
        if (failed && again.order == COMPUTE) shared_store_word(queue.failure_flag(), 1);
      });
    }
  }
};

// ---- Entry points ----

// Persistent: one CTA for each SM. Warpgroup 0 loads and issues, 1 corrects, and the others do the softmax.
KERNEL(THREADS, 1) void flasht_forward_bf16_d128_causal(ARGUMENT(Params) params) {
  const int warp = warp_uniform(thread_index() / 32);
  if (thread_index() == 32) {
    prefetch_tensor_map(params.q_map);
    prefetch_tensor_map(params.k_map);
    prefetch_tensor_map(params.v_map);
  }
  init_shared_memory();
  open_tensor_memory(warp == 4);
  await_previous_kernel();
  let_next_kernel_start();

  if (warp < 4) {
    shrink_registers<48>();
    if (warp == 0) return elect_one() ? schedule_blocks(params) : void();
    if (warp == 3) return Issuer(params).run();
    if (warp == 1 && elect_one()) load_keys_and_values(params);
  } else if (warp < 8) {
    shrink_registers<64>();
    [[maybe_unused]] const bool has_workspace = Corrector(params, warp_uniform(thread_index() / 32 % 4)).run();
    close_tensor_memory(thread_index() / 32 == 4, 128);
  } else {
    grow_registers<200>();
    SoftmaxWarp(params, warp_uniform(thread_index() / 128 - 2), warp_uniform(thread_index() / 32 % 4)).run();
  }
}
