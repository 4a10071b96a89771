// FlashT attention, backward: bf16, head dimension 128, value dimension 128, causal.
// Generated; edit the templates instead. Compile as C++17 for sm_90a.
// family=hopper block_m=64 block_n=128 sweeps=1 stages=2 kv_stages=1
// gradient_stages=2 piece_stages=2 l2_mib=16 parts=0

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

// Four 8 x 8 matrices; lane i gives the address of row i % 8 of matrix i / 8.
DEVICE Words load_matrices(u32 address) {
  Words words;
  asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0, %1, %2, %3}, [%4];"
               : "=r"(words.at[0]), "=r"(words.at[1]), "=r"(words.at[2]), "=r"(words.at[3])
               : "r"(address) : "memory");
  return words;
}

DEVICE void store_matrices(u32 address, Words words) {
  asm volatile("stmatrix.sync.aligned.m8n8.x4.shared.b16 [%4], {%0, %1, %2, %3};"
               ::"r"(words.at[0]), "r"(words.at[1]), "r"(words.at[2]), "r"(words.at[3]), "r"(address) : "memory");
}

// Not ld.global.nc, which ptxas is free to lift over the wait for the previous kernel.
DEVICE Words global_load(u64 address) {
  Words words;
  asm volatile("ld.global.v4.u32 {%0, %1, %2, %3}, [%4];"
               : "=r"(words.at[0]), "=r"(words.at[1]), "=r"(words.at[2]), "=r"(words.at[3]) : "l"(address));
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

DEVICE u64 global_load_eight(u64 address) {
  u64 bytes;
  asm volatile("ld.global.u64 %0, [%1];" : "=l"(bytes) : "l"(address));
  return bytes;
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

DEVICE void global_add_four(u64 address, const float *amounts) {
  asm volatile("red.global.add.v4.f32 [%4], {%0, %1, %2, %3};"
               ::"f"(amounts[0]), "f"(amounts[1]), "f"(amounts[2]), "f"(amounts[3]), "l"(address) : "memory");
}

// Whoever then sees the new count also sees what this thread had written, or seen written.
DEVICE void global_count_up(u64 address) {
  asm volatile("red.release.gpu.global.add.u32 [%0], 1;" ::"l"(address) : "memory");
}

// Returns whether the count got that far within some milliseconds. It serves as run_beside_previous_kernel too.
DEVICE bool global_poll_count(u64 address, u32 least) {
  ROLLED for (u32 polls = 0, word; polls < 1 << 14; polls++) {
    asm volatile("ld.acquire.gpu.global.u32 %0, [%1];" : "=r"(word) : "l"(address) : "memory");
    if (word >= least) return true;
  }
  return false;
}

// It gives up once the word at `guard` is no longer `expected`, and wipes that word itself after about a minute.
DEVICE void global_await_count(u64 address, u32 least, u64 guard, u32 expected) {
  ROLLED for (u32 polls = 1, word;; polls++) {
    asm volatile("ld.acquire.gpu.global.u32 %0, [%1];" : "=r"(word) : "l"(address) : "memory");
    if (word >= least) return;
    if (polls % 256 != 0) continue;
    if (polls == 1 << 27) asm volatile("st.relaxed.gpu.global.u32 [%0], 0;" ::"l"(guard) : "memory");
    asm volatile("ld.relaxed.gpu.global.u32 %0, [%1];" : "=r"(word) : "l"(guard) : "memory");
    if (word != expected) return;
  }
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

// Contiguous bytes, with no tensor map.
DEVICE void bulk_load(u32 to, u32 barrier, u64 from, u32 bytes) {
  asm volatile("cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes [%0], [%2], %3, [%1];"
               ::"r"(to), "r"(barrier), "l"(from), "r"(bytes) : "memory");
}

DEVICE void bulk_store(u64 to, u32 from, u32 bytes) {
  asm volatile("cp.async.bulk.global.shared::cta.bulk_group [%0], [%1], %2; cp.async.bulk.commit_group;"
               ::"l"(to), "r"(from), "r"(bytes) : "memory");
}

// Adds floats.
DEVICE void bulk_add(u64 to, u32 from, u32 bytes) {
  asm volatile("cp.reduce.async.bulk.global.shared::cta.bulk_group.add.f32 [%0], [%1], %2;"
               "cp.async.bulk.commit_group;"
               ::"l"(to), "r"(from), "r"(bytes) : "memory");
}

DEVICE void tma_prefetch(const TensorMap &map, int column, int row, int head, int batch) {
  asm volatile("cp.async.bulk.prefetch.tensor.4d.L2.global [%0, {%1, %2, %3, %4}];"
               ::"l"(&map), "r"(column), "r"(row), "r"(head), "r"(batch) : "memory");
}

DEVICE void prefetch_tensor_map(const TensorMap &map) {
  asm volatile("prefetch.tensormap [%0];" ::"l"(&map) : "memory");
}

// Until this thread's stores have read their shared memory.
DEVICE void tma_await_buffers() { asm volatile("cp.async.bulk.wait_group.read 0;" ::: "memory"); }

// Until they are in global memory.
DEVICE void tma_await_stores() { asm volatile("cp.async.bulk.wait_group 0;" ::: "memory"); }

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

DEVICE void wgmma_fence() { asm volatile("wgmma.fence.sync.aligned;" ::: "memory"); }

DEVICE void wgmma_commit() { asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory"); }

template <int STILL_RUNNING>
DEVICE void wgmma_wait() { asm volatile("wgmma.wait_group.sync.aligned %0;" ::"n"(STILL_RUNNING) : "memory"); }

// d = a b + (accumulate ? d : 0), 64 x N x 16 (32 in e4m3). An operand in shared memory is a descriptor.
template <Format, int N, Major B, class A>
DEVICE void wgmma(float *d, A a, u64 b, bool accumulate);
template <>
DEVICE void wgmma<BF16, 64, K_MAJOR>(float *d, const u32 *a, u64 b, bool accumulate) {
  asm volatile(
      "{ .reg .pred p; setp.ne.u32 p, %37, 0;"
      "wgmma.mma_async.sync.aligned.m64n64k16.f32.bf16.bf16 {"
      "%0, %1, %2, %3, %4, %5, %6, %7, %8, %9, %10, %11, %12, %13, %14, %15, %16, %17,"
      "%18, %19, %20, %21, %22, %23, %24, %25, %26, %27, %28, %29, %30, %31},"
      "{%32, %33, %34, %35}, %36, p, 1, 1, 0; }"
      : "+f"(d[0]), "+f"(d[1]), "+f"(d[2]), "+f"(d[3]), "+f"(d[4]), "+f"(d[5]), "+f"(d[6]), "+f"(d[7]),
        "+f"(d[8]), "+f"(d[9]), "+f"(d[10]), "+f"(d[11]), "+f"(d[12]), "+f"(d[13]), "+f"(d[14]), "+f"(d[15]),
        "+f"(d[16]), "+f"(d[17]), "+f"(d[18]), "+f"(d[19]), "+f"(d[20]), "+f"(d[21]), "+f"(d[22]), "+f"(d[23]),
        "+f"(d[24]), "+f"(d[25]), "+f"(d[26]), "+f"(d[27]), "+f"(d[28]), "+f"(d[29]), "+f"(d[30]), "+f"(d[31])
      : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "l"(b), "r"((u32)accumulate));
}
template <>
DEVICE void wgmma<BF16, 64, K_MAJOR>(float *d, u64 a, u64 b, bool accumulate) {
  asm volatile(
      "{ .reg .pred p; setp.ne.u32 p, %34, 0;"
      "wgmma.mma_async.sync.aligned.m64n64k16.f32.bf16.bf16 {"
      "%0, %1, %2, %3, %4, %5, %6, %7, %8, %9, %10, %11, %12, %13, %14, %15, %16, %17,"
      "%18, %19, %20, %21, %22, %23, %24, %25, %26, %27, %28, %29, %30, %31},"
      "%32, %33, p, 1, 1, 0, 0; }"
      : "+f"(d[0]), "+f"(d[1]), "+f"(d[2]), "+f"(d[3]), "+f"(d[4]), "+f"(d[5]), "+f"(d[6]), "+f"(d[7]),
        "+f"(d[8]), "+f"(d[9]), "+f"(d[10]), "+f"(d[11]), "+f"(d[12]), "+f"(d[13]), "+f"(d[14]), "+f"(d[15]),
        "+f"(d[16]), "+f"(d[17]), "+f"(d[18]), "+f"(d[19]), "+f"(d[20]), "+f"(d[21]), "+f"(d[22]), "+f"(d[23]),
        "+f"(d[24]), "+f"(d[25]), "+f"(d[26]), "+f"(d[27]), "+f"(d[28]), "+f"(d[29]), "+f"(d[30]), "+f"(d[31])
      : "l"(a), "l"(b), "r"((u32)accumulate));
}
template <>
DEVICE void wgmma<BF16, 128, N_MAJOR>(float *d, const u32 *a, u64 b, bool accumulate) {
  asm volatile(
      "{ .reg .pred p; setp.ne.u32 p, %69, 0;"
      "wgmma.mma_async.sync.aligned.m64n128k16.f32.bf16.bf16 {"
      "%0, %1, %2, %3, %4, %5, %6, %7, %8, %9, %10, %11, %12, %13, %14, %15, %16, %17,"
      "%18, %19, %20, %21, %22, %23, %24, %25, %26, %27, %28, %29, %30, %31, %32, %33, %34, %35,"
      "%36, %37, %38, %39, %40, %41, %42, %43, %44, %45, %46, %47, %48, %49, %50, %51, %52, %53,"
      "%54, %55, %56, %57, %58, %59, %60, %61, %62, %63},"
      "{%64, %65, %66, %67}, %68, p, 1, 1, 1; }"
      : "+f"(d[0]), "+f"(d[1]), "+f"(d[2]), "+f"(d[3]), "+f"(d[4]), "+f"(d[5]), "+f"(d[6]), "+f"(d[7]),
        "+f"(d[8]), "+f"(d[9]), "+f"(d[10]), "+f"(d[11]), "+f"(d[12]), "+f"(d[13]), "+f"(d[14]), "+f"(d[15]),
        "+f"(d[16]), "+f"(d[17]), "+f"(d[18]), "+f"(d[19]), "+f"(d[20]), "+f"(d[21]), "+f"(d[22]), "+f"(d[23]),
        "+f"(d[24]), "+f"(d[25]), "+f"(d[26]), "+f"(d[27]), "+f"(d[28]), "+f"(d[29]), "+f"(d[30]), "+f"(d[31]),
        "+f"(d[32]), "+f"(d[33]), "+f"(d[34]), "+f"(d[35]), "+f"(d[36]), "+f"(d[37]), "+f"(d[38]), "+f"(d[39]),
        "+f"(d[40]), "+f"(d[41]), "+f"(d[42]), "+f"(d[43]), "+f"(d[44]), "+f"(d[45]), "+f"(d[46]), "+f"(d[47]),
        "+f"(d[48]), "+f"(d[49]), "+f"(d[50]), "+f"(d[51]), "+f"(d[52]), "+f"(d[53]), "+f"(d[54]), "+f"(d[55]),
        "+f"(d[56]), "+f"(d[57]), "+f"(d[58]), "+f"(d[59]), "+f"(d[60]), "+f"(d[61]), "+f"(d[62]), "+f"(d[63])
      : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "l"(b), "r"((u32)accumulate));
}
template <>
DEVICE void wgmma<BF16, 64, N_MAJOR>(float *d, MMajor a, u64 b, bool accumulate) {
  asm volatile(
      "{ .reg .pred p; setp.ne.u32 p, %34, 0;"
      "wgmma.mma_async.sync.aligned.m64n64k16.f32.bf16.bf16 {"
      "%0, %1, %2, %3, %4, %5, %6, %7, %8, %9, %10, %11, %12, %13, %14, %15, %16, %17,"
      "%18, %19, %20, %21, %22, %23, %24, %25, %26, %27, %28, %29, %30, %31},"
      "%32, %33, p, 1, 1, 1, 1; }"
      : "+f"(d[0]), "+f"(d[1]), "+f"(d[2]), "+f"(d[3]), "+f"(d[4]), "+f"(d[5]), "+f"(d[6]), "+f"(d[7]),
        "+f"(d[8]), "+f"(d[9]), "+f"(d[10]), "+f"(d[11]), "+f"(d[12]), "+f"(d[13]), "+f"(d[14]), "+f"(d[15]),
        "+f"(d[16]), "+f"(d[17]), "+f"(d[18]), "+f"(d[19]), "+f"(d[20]), "+f"(d[21]), "+f"(d[22]), "+f"(d[23]),
        "+f"(d[24]), "+f"(d[25]), "+f"(d[26]), "+f"(d[27]), "+f"(d[28]), "+f"(d[29]), "+f"(d[30]), "+f"(d[31])
      : "l"(a.descriptor), "l"(b), "r"((u32)accumulate));
}

// d = a b, with the old d dead.
template <Format, int N, Major B, class A>
DEVICE void wgmma_fresh(float *d, A a, u64 b);
template <>
DEVICE void wgmma_fresh<BF16, 64, K_MAJOR>(float *d, const u32 *a, u64 b) {
  asm volatile(
      "{ .reg .pred p; setp.ne.u32 p, %37, 0;"
      "wgmma.mma_async.sync.aligned.m64n64k16.f32.bf16.bf16 {"
      "%0, %1, %2, %3, %4, %5, %6, %7, %8, %9, %10, %11, %12, %13, %14, %15, %16, %17,"
      "%18, %19, %20, %21, %22, %23, %24, %25, %26, %27, %28, %29, %30, %31},"
      "{%32, %33, %34, %35}, %36, p, 1, 1, 0; }"
      : "=f"(d[0]), "=f"(d[1]), "=f"(d[2]), "=f"(d[3]), "=f"(d[4]), "=f"(d[5]), "=f"(d[6]), "=f"(d[7]),
        "=f"(d[8]), "=f"(d[9]), "=f"(d[10]), "=f"(d[11]), "=f"(d[12]), "=f"(d[13]), "=f"(d[14]), "=f"(d[15]),
        "=f"(d[16]), "=f"(d[17]), "=f"(d[18]), "=f"(d[19]), "=f"(d[20]), "=f"(d[21]), "=f"(d[22]), "=f"(d[23]),
        "=f"(d[24]), "=f"(d[25]), "=f"(d[26]), "=f"(d[27]), "=f"(d[28]), "=f"(d[29]), "=f"(d[30]), "=f"(d[31])
      : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "l"(b), "r"(0));
}
template <>
DEVICE void wgmma_fresh<BF16, 64, K_MAJOR>(float *d, u64 a, u64 b) {
  asm volatile(
      "{ .reg .pred p; setp.ne.u32 p, %34, 0;"
      "wgmma.mma_async.sync.aligned.m64n64k16.f32.bf16.bf16 {"
      "%0, %1, %2, %3, %4, %5, %6, %7, %8, %9, %10, %11, %12, %13, %14, %15, %16, %17,"
      "%18, %19, %20, %21, %22, %23, %24, %25, %26, %27, %28, %29, %30, %31},"
      "%32, %33, p, 1, 1, 0, 0; }"
      : "=f"(d[0]), "=f"(d[1]), "=f"(d[2]), "=f"(d[3]), "=f"(d[4]), "=f"(d[5]), "=f"(d[6]), "=f"(d[7]),
        "=f"(d[8]), "=f"(d[9]), "=f"(d[10]), "=f"(d[11]), "=f"(d[12]), "=f"(d[13]), "=f"(d[14]), "=f"(d[15]),
        "=f"(d[16]), "=f"(d[17]), "=f"(d[18]), "=f"(d[19]), "=f"(d[20]), "=f"(d[21]), "=f"(d[22]), "=f"(d[23]),
        "=f"(d[24]), "=f"(d[25]), "=f"(d[26]), "=f"(d[27]), "=f"(d[28]), "=f"(d[29]), "=f"(d[30]), "=f"(d[31])
      : "l"(a), "l"(b), "r"(0));
}
template <>
DEVICE void wgmma_fresh<BF16, 64, N_MAJOR>(float *d, MMajor a, u64 b) {
  asm volatile(
      "{ .reg .pred p; setp.ne.u32 p, %34, 0;"
      "wgmma.mma_async.sync.aligned.m64n64k16.f32.bf16.bf16 {"
      "%0, %1, %2, %3, %4, %5, %6, %7, %8, %9, %10, %11, %12, %13, %14, %15, %16, %17,"
      "%18, %19, %20, %21, %22, %23, %24, %25, %26, %27, %28, %29, %30, %31},"
      "%32, %33, p, 1, 1, 1, 1; }"
      : "=f"(d[0]), "=f"(d[1]), "=f"(d[2]), "=f"(d[3]), "=f"(d[4]), "=f"(d[5]), "=f"(d[6]), "=f"(d[7]),
        "=f"(d[8]), "=f"(d[9]), "=f"(d[10]), "=f"(d[11]), "=f"(d[12]), "=f"(d[13]), "=f"(d[14]), "=f"(d[15]),
        "=f"(d[16]), "=f"(d[17]), "=f"(d[18]), "=f"(d[19]), "=f"(d[20]), "=f"(d[21]), "=f"(d[22]), "=f"(d[23]),
        "=f"(d[24]), "=f"(d[25]), "=f"(d[26]), "=f"(d[27]), "=f"(d[28]), "=f"(d[29]), "=f"(d[30]), "=f"(d[31])
      : "l"(a.descriptor), "l"(b), "r"(0));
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
  store_matrices(buffer + swizzled(lane_index() % 16, column % 64 / 8 + lane_index() / 16), pairs);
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

constexpr int BLOCK_M = 64;  // query rows in a block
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

struct RowRange { int first, end; };

// The rows whose range reaches into these keys.
DEVICE RowRange rows_seeing(const Params &params, Block block, int key, int last_key) {
  const Sequence sequence = sequence_of(params, block);
  if (key >= sequence.kv_length) return {};
  RowRange rows = {0, sequence.q_length};
  rows.first = max(int(key - sequence.diagonal), rows.first);
  return rows.first < sequence.q_length ? rows : RowRange{};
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

DEVICE void fill_query(const Params &params, Place place, bool spoiled) {
  fill_row<HEAD_DIM>(params.d_q, place, spoiled);
}

DEVICE void fill_key(const Params &params, Place place, bool spoiled) {
  fill_row<HEAD_DIM>(params.d_k, place, spoiled), fill_row<VALUE_DIM>(params.d_v, place, spoiled);
}

// One thread's share of the places of a tensor.
template <class Visit>
DEVICE void each_place(const Params &params, u32 heads, u32 rows, u64 thread, u64 threads, Visit visit) {
  ROLLED for (int batch = 0; batch < params.batch; batch++)
    ROLLED for (int head = 0; head < heads; head++)
      ROLLED for (u64 row = thread; row < rows; row += threads) visit(Place{batch, head, int(row)});
}

// For a call that has lost its workspace. As many threads of each CTA take part.
DEVICE void spoil_results(const Params &params, u64 thread, u64 threads, u32 cta = cta_index(), u32 ctas = cta_count()) {
  thread += cta * threads, threads *= ctas;
  each_place(params, params.heads, params.q_length, thread, threads, [&](Place at) { fill_query(params, at, true); });
  each_place(params, params.kv_heads, params.kv_length, thread, threads, [&](Place at) { fill_key(params, at, true); });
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

// ---- Slots: what the workspace holds for each block of query rows ----

// A weight is 2^((score - TOP) x scale_log2 - SHIFT). TOP is 0 unless the LSE is too large to be exact.
// DELTA is rowsum(dO x O), less the LSE's gradient.
enum Statistic { SHIFT, DELTA, TOP, STATISTICS };
constexpr u32 STATISTICS_BYTES = 768;

DEVICE float gain_in(u64) { return 1.f; }

// After the statistics: a number of the features' for each 16 rows, and how many tiles have added to dQ.
constexpr u32 ROW_SHARES = 768, RANKS = 784, SLOT_BYTES = 896;

// Ordered so that the four rows that a lane has of every 16 lie together.
DEVICE u32 statistic_offset(Statistic which, u32 row) {
  return 4 * (which * BLOCK_M + row / 16 * 16 + row % 8 / 2 * 4 + row / 8 % 2 * 2 + row % 2);
}

DEVICE u32 slots_per_head(const Params &params) { return params.batch * blocks_in(params, params.q_length); }
DEVICE u32 first_slot(const Params &params, Block sequence) {
  return sequence.batch * blocks_in(params, params.q_length);
}

DEVICE Block rows_in_slot(const Params &params, u32 slot) {
  const u32 blocks = blocks_in(params, params.q_length);
  return {int(slot / blocks), 0, int(slot % blocks * BLOCK_M)};
}

DEVICE u64 slot_address(const Params &params, u32 index) { return params.query_slots + u64(index) * SLOT_BYTES; }

DEVICE u64 slot_of(const Params &params, Block rows) {
  return slot_address(params, rows.head * slots_per_head(params) + first_slot(params, rows) + (u32)rows.row / BLOCK_M);
}

DEVICE void await_rank(const Params &params, u64 counter, u32 rank) {
  global_await_count(counter, rank, stamp_address(params), params.call);
}

// The kernels before and after the main one have a CTA for each slot, with a warp for each 16 rows of it. Further
// CTAs see to the split tiles.
constexpr u32 SLOT_THREADS = 2 * BLOCK_M;
DEVICE u32 slot_count(const Params &params) { return slots_per_head(params) * params.heads; }

DEVICE Block block_in_slot(const Params &params, u32 index) {
  Block rows = rows_in_slot(params, index % slots_per_head(params));
  rows.head = index / slots_per_head(params);
  return rows;
}

// ---- Parts: the order of a tile's visits, and their division among several items ----
//
// A visit is to one block of rows in one query head. A KV head's visits have numbers, from its last block to its first,
// and each block goes through all the query heads. Every tile follows that order, so neighbouring tiles stay on the
// same rows of Q, dO and dQ. Under a sliding range the numbers start again after a period as long as a tile's own
// visits, which keeps that true. A split tile has a part for each range of numbers.

// A range of a tile's visits.
struct Part {
  int row, head, visits;  // the head is the one before its first
};

// Where items add in order and few heads lie between them, parts of all the rows must run together.
DEVICE bool mixes_parts(const Params &params) {
  return false && params.batch * params.kv_heads <= 2;
}

// Otherwise parts shrink steadily, so that the last ones level the finish.
DEVICE int first_number(u32 period, u32 part, u32 parts, bool are_equal) {
  const u32 whole = parts * parts, left = (parts - part) * (are_equal ? parts : parts - part);
  return period - period / whole * left - period % whole * left / whole;
}

// All of a tile's visits.
struct Course {
  int group, first_block, end_block, period, start, count, wrapped;  // the last `wrapped` have the lowest numbers
  bool has_equal_parts;

  DEVICE Course(const Params &params, Block rows, int first_key)
      : group(max(params.group_size, 1)), has_equal_parts(mixes_parts(params)) {
    const Sequence sequence = sequence_of(params, rows);
    const RowRange range = rows_seeing(params, rows, first_key, first_key + BLOCK_N - 1);
    const u32 blocks = blocks_in(params, sequence.q_length);
    first_block = (u32)range.first / BLOCK_M, end_block = blocks_in(params, range.end);
    count = max(end_block - first_block, 0) * params.group_size;
    period = blocks * group, start = (blocks - end_block) * group, wrapped = 0;
  }

  DEVICE int visits_before(u32 part, u32 parts) const {
    const int number = first_number(period, part, parts, has_equal_parts);
    return min(max(number - start, 0), count) + min(number, wrapped);
  }

  DEVICE Part part(int kv_head, u32 index, u32 parts) const {
    const int before = visits_before(index, parts);
    const u32 from_top = before - wrapped + (before < wrapped ? count : 0);
    Part part = {int(end_block - 1 - from_top / group) * BLOCK_M, int(kv_head * group + from_top % group) - 1,
                 visits_before(index + 1, parts) - before};
    return part;
  }
};

// Which tiles are split. runtime/parts.c sets the parameters.
// Those of the batch's last KV heads are.
DEVICE int split_head_number(const Params &params, Block sequence) {
  return (sequence.batch - params.batch) * params.kv_heads + sequence.head + params.split_heads;
}

DEVICE u32 parts_of(const Params &params, Block sequence) {
  return split_head_number(params, sequence) < 0 ? 1 : params.splits;
}

DEVICE u32 split_number(const Params &params, Block sequence, u32 first_key) {
  return split_head_number(params, sequence) * tiles_holding(params.kv_length) + first_key / BLOCK_N;
}

// Its first key is the block's row. Returns whether there is such a tile.
DEVICE bool find_split_tile(const Params &params, u32 number, Block &tile) {
  const u32 tiles = tiles_holding(params.kv_length);
  if (number >= params.split_heads * tiles) return false;
  const u32 head = params.batch * params.kv_heads - params.split_heads + number / tiles;
  tile = {int(head / params.kv_heads), int(head % params.kv_heads), int(number % tiles * BLOCK_N)};
  return true;
}

// ---- Sums: float32 gradients in the workspace, to which several CTAs add ----
//
// They take only the rows that exist, so short sequences waste nothing. A piece of the columns lies in pairs of rows,
// and a pair in steps of 16 columns. A step is one cache line, in the order of the registers that hold it.

DEVICE constexpr int whole_steps(int columns) { return (columns + 15) / 16 * 16; }
DEVICE int whole_pairs(int rows) { return (rows + 1) & ~1; }

DEVICE Words bits_of(Four four) {
  return {{float_to_bits(four.at[0]), float_to_bits(four.at[1]), float_to_bits(four.at[2]), float_to_bits(four.at[3])}};
}

// Where those lie, in a piece that is `width` wide.
DEVICE u32 offset_of_four(u32 width, u32 pair, u32 column) {
  return 8 * (pair * width + column) + lane_index() % 8 * 16;
}

DEVICE void add_four(u64 to, Four four) { global_add_four(to, four.at); }
DEVICE void store_four(bool wanted, u64 to, Four four) { global_store_if(wanted, to, bits_of(four)); }
DEVICE Words load_four(u64 from) { return global_load(from); }

// Of one block's rows, or one tile's keys.
template <int COLUMNS, int PIECE = 64> struct Sums {
  static constexpr int PADDED = whole_steps(COLUMNS), WIDEST = whole_steps(PIECE), ROW_BYTES = 4 * PADDED;
  u64 address;
  int rows;  // in whole pairs

  // A piece is named by its first column.
  static DEVICE int width(int piece) { return PADDED % WIDEST == 0 ? WIDEST : min(PADDED - piece, WIDEST); }
  DEVICE u64 at(int row, int piece) const { return address + u32(4 * (piece * rows + row * width(piece))); }

  // For the warp whose 16 rows begin at `row`. Rows past the end, whose dQ is 0, go to the last pair: a test would
  // become a branch around each addition.
  DEVICE bool has(int row, int r) const { return row + Mma::lane_row(r) < rows; }
  DEVICE u64 four_at(int row, int piece, int column, int r) const {
    return at(0, piece) + offset_of_four(width(piece), u32(min(row + Mma::lane_row(r), rows - 1)) / 2, 0) + 8 * column;
  }

  // From the first column of a piece on.
  template <class Values> DEVICE void load(Values &values, int row, int first_column) const {
    UNROLL for (int column = 0; column < 2 * Values::SIZE; column += 16)
      UNROLL for (int r = 0; r < Mma::ROWS && (PADDED % WIDEST == 0 || first_column + column < PADDED); r++) {
        const Words words = load_four(four_at(row, first_column + column / WIDEST * WIDEST, column % WIDEST, r));
        UNROLL for (int j = 0; j < 4; j++)
          if (index_in_step(column, r, j) < Values::SIZE)
            values.at[index_in_step(column, r, j)] = bits_to_float(words.at[j]);
      }
  }

  // By a whole CTA of the kernel before.
  DEVICE void clear() const {
    for (int at = 16 * thread_index(); at < rows * ROW_BYTES; at += 16 * SLOT_THREADS)
      global_store_if(true, address + at, {});
  }
};

// dQ is added up in pieces of this many columns.
[[maybe_unused]] constexpr int PIECE_COLUMNS = 64, PIECES_ACROSS = 2;
using Piece = Fragment<PIECE_COLUMNS>;
using QuerySums = Sums<HEAD_DIM, PIECE_COLUMNS>;

DEVICE QuerySums query_sums(const Params &params, Block block) {
  const u64 first = u64(block.head * params.batch + block.batch) * whole_pairs(params.q_length) + block.row;
  const int rows = min(whole_pairs(row_count(params, block) - block.row), BLOCK_M);
  return {params.query_sums + first * QuerySums::ROW_BYTES, rows};
}

// A split tile has sums for dK and dV, and then counts of the parts that have added to each share of them.
struct KeySums {
  static constexpr u32 BYTES = 131200;
  static constexpr u32 D_V = BLOCK_N * Sums<HEAD_DIM>::ROW_BYTES, TURNS = D_V + BLOCK_N * Sums<VALUE_DIM>::ROW_BYTES;
  u64 address;

  DEVICE KeySums(const Params &params, Block sequence, int first_key)
      : address(params.key_sums + u64(split_number(params, sequence, first_key)) * BYTES) {}

  DEVICE Sums<HEAD_DIM> d_k() const { return {address, BLOCK_N}; }
  DEVICE Sums<VALUE_DIM> d_v() const { return {address + D_V, BLOCK_N}; }
  DEVICE u64 turns(bool of_d_v, int key, int slice) const {
    return address + TURNS + 4 * (2 * (slice * BLOCK_N + key) / 16 + of_d_v);
  }

  DEVICE void clear() const {
    for (u32 at = 16 * thread_index(); at < BYTES; at += 16 * SLOT_THREADS) global_store_if(true, address + at, {});
  }
};

// ---- Work: an item is a tile of one KV head's keys, or a part of its visits ----

struct KeyTile {
  Block sequence;  // with the KV head
  int first_key;
  Part part;
};

DEVICE bool is_split(const Params &params, KeyTile tile) { return parts_of(params, tile.sequence) > 1; }
DEVICE bool has_nothing_to_do(const Params &params, KeyTile tile) {
  return tile.part.visits == 0 && is_split(params, tile);
}

// Whole heads go first, and then the split ones part by part. So an item waits only for earlier ones.
struct Work {
  using Item = KeyTile;

  static DEVICE u32 heads(const Params &params) { return params.kv_heads; }
  static DEVICE u32 blocks_of_head(const Params &, int, int kv_length) { return tiles_holding(kv_length); }
  static DEVICE u32 split_heads(const Params &params, int) { return params.split_heads; }
  static DEVICE u32 items_in(const Params &params, u32 tiles) {
    return tiles + params.split_heads * tiles_holding(params.kv_length) * (params.splits - 1);
  }

  // KV heads whose rows fit in L2 together.
  struct Group { u32 first, size, run; };  // a run is a head's tiles that start one after another

  static DEVICE Group group_of(const Params &params, u32 head, u32 heads, u32 tiles, int q_length, bool levels) {
    constexpr u32 ROWS_IN_L2 = (16 << 20) / (6 * HEAD_DIM + 2 * VALUE_DIM);
    const u32 size = min(max(ROWS_IN_L2 / max(q_length, BLOCK_M) / max(params.group_size, 1), 1u), heads);
    const u32 first = head / size * size;
    // The last group needs enough short tiles to level the finish, whether or not it fits. With grouped heads it is far
    // from fitting, so a run of tiles shares what the first of them brings into L2.
    constexpr u32 LAST_TILES = 256;
    constexpr int LONGEST_RUN = 8;
    const u32 last = (heads - min(max(LAST_TILES / max(tiles, 1u), 1u), heads)) / size * size;
    if (levels && first >= last) return {last, heads - last, (u32)min(max(params.group_size, 1), LONGEST_RUN)};
    return {first, min(size, heads - first), 1};
  }

  // A group goes tile by tile. So a triangle's longest tiles come first, and tiles that add to the same dQ start some
  // time apart.
  static DEVICE HeadAndStart in_groups(const Params &params, u32 index, u32 heads, u32 tiles, int q_length,
                                       bool levels) {
    const Group group = group_of(params, index / tiles, heads, tiles, q_length, levels);
    index -= group.first * tiles;
    const u32 first = index / (group.size * group.run) * group.run, run = min(group.run, tiles - first);
    index -= first * group.size;
    return {group.first + index / run, first + index % run};
  }

  // An item waits for the same part of the tile before, and for the part before of its own tile. Both lie on the
  // diagonal before its own, and so have a start.
  static DEVICE u32 along_diagonals(u32 index, u32 tiles, u32 parts) {
    ROLLED for (u32 diagonal = 0;; diagonal++) {
      const u32 first = max(diagonal + 1, tiles) - tiles, count = min(diagonal + 1, parts) - first;
      if (index < count || count == 0) return (first + index) * (tiles - 1) + diagonal;
      index -= count;
    }
  }

  // The start is the item's number within its head.
  static DEVICE HeadAndStart order(const Params &params, u32 index, u32 heads, int q_length, int kv_length) {
    const u32 tiles = tiles_holding(kv_length), split = split_heads(params, q_length);
    u32 first_head = 0, part = 0;
    heads -= split;
    if (index >= heads * tiles) {
      index -= heads * tiles, first_head = heads, heads = split;
      const u32 parts = params.splits;
      if (mixes_parts(params)) return {first_head + index % heads, along_diagonals(index / heads, tiles, parts)};
      part = index / (heads * tiles), index %= heads * tiles;
    }
    const HeadAndStart at = in_groups(params, index, heads, tiles, q_length, split == 0);
    return {first_head + at.head, part * tiles + at.start};
  }

  static DEVICE u32 block_number(const Params &, u32 index) { return index; }

  static DEVICE Item item(const Params &params, Block block, u32) {
    const u32 number = block.row, tiles = tiles_holding(sequence_of(params, block).kv_length);
    const int first_key = number % tiles * BLOCK_N;
    block.row = 0;
    const Course course(params, block, first_key);
    return {block, first_key, course.part(block.head, number / tiles, parts_of(params, block))};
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

// Every item comes from a counter, so a CTA may wait for those with earlier items: they are sure to be running.
// A whole warp asks.
struct Deal {
  static constexpr int COUNTERS = 2;  // one for each sweep
  const int sweep = 0;
  u32 index = 0;

  DEVICE Counter counter(const Params &params) const { return {params.workspace + 16 * sweep}; }

  // The kernel before does this.
  static DEVICE void open(const Params &params) {
    if (cta_index() == 0 && thread_index() < COUNTERS) Deal{int(thread_index())}.counter(params).open(params);
  }

  // None is left once the workspace is lost, since an item that another call drew would be waited for in vain.
  DEVICE u32 draw_number(const Params &params) const {
    const u32 number = counter(params).draw(params);
    if (number == Counter::SPOILED) give_up_workspace(params);
    return owns_workspace(params) ? number : ~0u;
  }

  DEVICE bool draw(const Params &params) {
    index = warp_uniform(lane_index() == 0 ? draw_number(params) : 0);
    return index < item_count(params);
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

// ---- Visits: a CTA owns a tile of keys, and takes it through the blocks of rows of its part ----

constexpr bool IN_ORDER = false;  // tiles add to a block's dQ in the order of their keys

// Whole warps step through them together.
struct Visits {
  Block rows;
  Part part;  // with the visits that are left
  int first_key, end_head;

  DEVICE Visits(const Params &params, KeyTile tile) : rows(tile.sequence), part(tile.part), first_key(tile.first_key) {
    end_head = (rows.head + 1) * params.group_size;
    rows.head = part.head, rows.row = part.row;
  }

  DEVICE void descend(const Params &params, int blocks) {
    rows.head -= blocks * params.group_size, rows.row -= blocks * BLOCK_M;
  }

  DEVICE bool next(const Params &params) {
    // Given a plain test, ptxas would reshape the warpgroups' loops.
    ROLLED for (rows.head++, part.visits--; part.visits >= 0; descend(params, 1))
      if (rows.head < end_head) return true;
    return false;
  }

  // It is 0 unless a mask hides part of the tile.
  DEVICE u32 list_entry() const {
    return 0;
  }

  // How many earlier tiles visit the same rows.
  DEVICE u32 rank(const Params &params) const {
    return (u32)first_key / BLOCK_N - (u32)key_start(params, sequence_of(params, rows), rows.row) / BLOCK_N;
  }
};

// ---- Places: the row and the key of each of a thread's scores. They are transposed: a fragment's rows are keys, and
// its columns are query rows. Weights and score gradients are then A operands for dV and dK as they stand ----

// A warp's 16 keys, and the rows that see this lane's.
struct WarpKeys {
  int first;
  RowRange seen_by[Layout::ROWS];

  DEVICE void take(const Params &params, Block sequence, int first_key) {
    first = first_key;
    UNROLL for (int r = 0; r < Layout::ROWS; r++)
      seen_by[r] = rows_seeing(params, sequence, first + Layout::lane_row(r), first + Layout::lane_row(r));
  }
};

struct Places {
  static constexpr bool KEYS_ARE_COLUMNS = false, HAS_RANGE = true;
  const Params &params;
  const Block rows;  // from the fragment's first column on
  const WarpKeys keys;
  const u32 entry;  // of the tile, in the block's list
  const int first_key = keys.first;

  DEVICE Sequence sequence() const { return sequence_of(params, rows); }
  DEVICE int lane_query() const { return rows.row + Layout::lane_column(); }
  DEVICE int lane_key(int r) const { return first_key + Layout::lane_row(r); }

  // Rows and keys past the end stand for the last one, so that something can be read for them.
  DEVICE Block query(int i) const { return nearest_query(params, rows, Layout::lane_column() + Layout::column_of(i)); }
  DEVICE int key(int i) const { return min(lane_key(Layout::row_of(i)), sequence().kv_length - 1); }

  // From the key to the row's position, as a base and a constant.
  static DEVICE constexpr int base_row(int) { return 0; }
  DEVICE float base_distance(int r, int less = 0) const {
    return lane_query() + sequence().position - lane_key(r) - less;
  }
  static DEVICE constexpr int further_distance(int i) {
    return Layout::column_of(i) - Layout::row_gap(Layout::row_of(i));
  }

  // The columns that may see a thread's key r, counted from its lane's first.
  DEVICE int first_column(int r) const { return keys.seen_by[r].first - lane_query(); }
  DEVICE int end_column(int r) const {
    return HAS_RANGE ? keys.seen_by[r].end - lane_query() : lane_key(r) < sequence().kv_length ? BLOCK_M : 0;
  }

  DEVICE bool is_partly_masked() const { return false; }

  template <class Tile, class Table> DEVICE void hide(Tile &scores, Table table) const {
    UNROLL for (int i = 0; i < Tile::SIZE; i++)
      if (table.hides(table.row_of(query(i)), key(i))) scores.at[i] = -infinity();
  }
};

using Where = Places;  // the forward pass tells them apart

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
  hide_out_of_range<true, true>(at, scores);
  hide_masked(at, scores);
}

// ---- Features: what happens to scores, weights and results beyond plain attention ----

// The hooks, in the order of their calls. A feature's struct hides those that it needs, and may take
// Places for Where.
struct Feature {
  // Before the scores are there.
  DEVICE void begin_tile(Where) {}
  // A modifier takes over the scale that reaches it, and params.scale is what remains after them all.
  template <class Tile> DEVICE void on_scores(Where, Tile &scores, Tile &derivatives) const {}
  // For the 16 rows of one step.
  template <class... Tiles> DEVICE void zero_dropped(Where, int step, Tiles &...tiles) const {}
  // dS, times `gain`, likewise.
  template <class Tile> DEVICE void on_gradients(Where, int step, const Tile &gradients, float gain) const {}
  DEVICE void end_visits(const Params &) const {}

  // In the kernel before. A row's shares of a head's gradient are added up for each warp, and kept in its slot.
  template <class Join> DEVICE void extra_logits(const Params &, int head, Join join) const {}
  DEVICE void on_delta(const Params &, int head, float lse, float delta, float &share) const {}
  // In some CTAs of the kernel after, once the main one has ended.
  DEVICE void finish(const Params &, u32 cta, u32 ctas) const {}
};

struct Sinks : Feature {
  template <class Join> DEVICE void extra_logits(const Params &params, int head, Join join) const {
    if (params.sinks) join(load_float(params.sinks, head));
  }

  DEVICE void on_delta(const Params &params, int head, float lse, float delta, float &share) const {
    if (params.sinks) share -= fast_exp2((load_float(params.sinks, head) - lse) * LOG2_E) * delta;
  }

  // A warp adds up one head's shares, in an order that never changes.
  DEVICE void finish(const Params &params, u32 cta, u32 ctas) const {
    constexpr u32 SHARES = BLOCK_M / 16;
    if (!params.d_sinks || thread_index() >= 32) return;
    ROLLED for (u32 head = cta; head < params.heads; head += ctas) {
      float sum = 0.f;
      for (u32 i = lane_index(); i < slots_per_head(params) * SHARES; i += 32)
        sum += load_float(slot_address(params, head * slots_per_head(params) + i / SHARES) + ROW_SHARES, i % SHARES);
      UNROLL for (int lanes = 1; lanes < 32; lanes *= 2) sum += shuffle_xor(sum, lanes);
      if (lane_index() == 0) store_float(params.d_sinks, head, sum);
    }
  }
};

struct Features {
  Sinks sinks;
  template <class... All> DEVICE void begin_tile(All &&...all) { sinks.begin_tile(all...); }
  template <class... All> DEVICE void on_scores(All &&...all) { sinks.on_scores(all...); }
  template <class... All> DEVICE void zero_dropped(All &&...all) { sinks.zero_dropped(all...); }
  template <class... All> DEVICE void on_gradients(All &&...all) { sinks.on_gradients(all...); }
  template <class... All> DEVICE void end_visits(All &&...all) { sinks.end_visits(all...); }
  template <class... All> DEVICE void extra_logits(All &&...all) { sinks.extra_logits(all...); }
  template <class... All> DEVICE void on_delta(All &&...all) { sinks.on_delta(all...); }
  template <class... All> DEVICE void finish(All &&...all) { sinks.finish(all...); }

  // Returns the derivatives of the new scores by the old.
  template <class Tile> DEVICE Tile modify(Where at, Tile &scores) {
    Tile derivatives = Tile::all(1.f);
    on_scores(at, scores, derivatives);
    return derivatives;
  }
};

// What the weights that are not dropped must be multiplied by.
DEVICE float weight_gain(const Params &params) { return 1.f; }

// ---- Gradients: from a visit's scores and dP to the operands of dV and dK ----

constexpr int WARP_ROWS = BLOCK_M / 1;  // of a block, whose scores one warp computes
using Scores = Fragment<WARP_ROWS>;
using Operands = Scores::Rounded;

// One statistic of a warp's rows, in shared memory. A step is 16 rows, of which a lane has four.
struct StoredValues {
  u32 address;

  DEVICE Words of(int step) const { return shared_load(address + 64 * step + lane_index() % 4 * 16); }
};

// The same in registers, where they serve twice or can be fetched early.
struct LoadedValues {
  Words at[WARP_ROWS / 16];

  DEVICE LoadedValues(StoredValues stored) { UNROLL for (int i = 0; i < WARP_ROWS / 16; i++) at[i] = stored.of(i); }
  DEVICE Words of(int step) const { return at[step]; }
};

// Calls use(i, value) for each of a lane's scores in a step.
template <class Values, class Use> DEVICE void each_score(const Values &values, int step, Use use) {
  const Words words = values.of(step);
  UNROLL for (int j = 0; j < 8; j++) use(8 * step + j, bits_to_float(words.at[Scores::rank_in_row(j)]));
}

struct Statistics {
  u32 address;

  DEVICE StoredValues operator[](Statistic which) const { return {address + statistic_offset(which, 0)}; }

  DEVICE float gain() const {
    return 1.f;
  }

  DEVICE bool has_tops() const {
    u32 bits = 0;
    UNROLL for (int row = 0; row < WARP_ROWS; row += 32)
      bits |= shared_load_word(address + statistic_offset(TOP, 0) + 4 * ((row + lane_index()) % WARP_ROWS));
    return warp_any(bits);
  }
};

// What turns a warp's scores into weights. It can be had before they are.
struct Normalizer {
  const StoredValues tops;
  const bool has_tops;
  const LoadedValues shifts;

  DEVICE Normalizer(Statistics statistics)
      : tops(statistics[TOP]), has_tops(statistics.has_tops()), shifts(statistics[SHIFT]) {}
};

// Turns scores into weights, and returns the modifiers' derivatives.
DEVICE Scores recompute_weights(Places at, Features &features, const Normalizer &normalizer, Scores &scores) {
  const Params &params = at.params;
  const Scores derivatives = features.modify(at, scores);
  if (params.scale < 0 || at.is_partly_masked() || !is_within_range(params, at.rows, at.first_key, 16))
    make_scale_positive(params, scores), mask(at, scores);
  if (normalizer.has_tops)
    UNROLL for (int step = 0; step < WARP_ROWS / 16; step++)
      each_score(normalizer.tops, step, [&](int i, float top) {
        // Should these huge scores differ in a last bit from those that gave the top, their weights still stay finite.
        if (top != 0.f) scores.at[i] = min_keeping_nan(scores.at[i] - top, 0.f);
      });
  UNROLL for (int step = 0; step < WARP_ROWS / 16; step++)
    each_score(normalizer.shifts, step, [&](int i, float shift) {
      scores.at[i] = fast_exp2(fmaf(scores.at[i], params.scale_log2, -shift));
    });
  return derivatives;
}

// dK is kept at the gain of the block that adds to it next.
DEVICE bool changes_gain(float from, float to) { return false; }

template <int COLUMNS> DEVICE void change_gain(Fragment<COLUMNS> &d_k, float from, float to) {
  if (changes_gain(from, to))
    UNROLL for (float &value : d_k.at) value *= to * fast_reciprocal(from);
}

// From the weights and dP. dV's weight gain, and dK's and dQ's scale, are left for later.
template <class Deltas>
DEVICE void differentiate(Places at, Features &features, const Deltas &deltas, float gain, const Scores &weights,
                          Scores &gradients, const Scores &derivatives, Operands &for_d_v, Operands &for_d_k) {
  Scores kept = weights;
  UNROLL for (int step = 0; step < WARP_ROWS / 16; step++) {
    features.zero_dropped(at, step, gradients, kept);
    each_score(deltas, step, [&](int i, float delta) {
      gradients.at[i] = weights.at[i] * fmaf(gradients.at[i], weight_gain(at.params) * gain, -delta);
    });
    features.on_gradients(at, step, gradients, gain);
    UNROLL for (int i = 8 * step; i < 8 * step + 8; i++) gradients.at[i] *= derivatives.at[i];
    kept.round(for_d_v, 4 * step, 4 * step + 4), gradients.round(for_d_k, 4 * step, 4 * step + 4);
  }
}

// For other warps, such as dS for dQ. In shared memory they lie in chunks of BLOCK_N keys by 64 rows.
constexpr u32 SHARED_CHUNK_BYTES = BLOCK_N * 128;

DEVICE void share_operands(u32 buffer, int key, u32 first_row, const Operands &operands) {
  UNROLL for (int down = 0; down < WARP_ROWS; down += 16) {
    const u32 *pairs = operands.at + down / 4, row = first_row + down;
    stage_pairs(buffer + row / 64 * SHARED_CHUNK_BYTES + key * 128, row, {{pairs[0], pairs[1], pairs[2], pairs[3]}});
  }
}

// ---- Dots: products of rows that lie in global memory, for the kernel before ----

// d += a b, 16 x 8 x 16.
DEVICE void multiply(float *d, const u32 *a, u32 b0, u32 b1) {
  mma<FORMAT>(d, a, b0, b1);
}

// This lane's two rows of 16, with zeros where they do not exist.
struct RowPair {
  u64 address[2];
  bool exists[2];

  // A lane's eight neighbours, of the 32 columns from `first_column` on.
  static DEVICE int lane_column(int first_column) { return first_column + 8 * (lane_index() % 4); }
  template <int COLUMNS> DEVICE bool has(int first_column, int half) const {
    return exists[half] && lane_column(first_column) < COLUMNS;
  }
  template <int COLUMNS> DEVICE Words load(int first_column, int half) const {
    return has<COLUMNS>(first_column, half) ? global_load(address[half] + 2 * lane_column(first_column)) : Words{};
  }
};

DEVICE RowPair rows_from(const Tensor &tensor, Place place, int rows_left) {
  return {{row_address(tensor, place, Mma::lane_row(0)), row_address(tensor, place, Mma::lane_row(1))},
          {Mma::lane_row(0) < rows_left, Mma::lane_row(1) < rows_left}};
}

// The A operands of those 32 columns. Each quad transposes the pairs that it has loaded.
struct RowOperands {
  Words steps[2];

  DEVICE void take(int half, Words pairs) {
    UNROLL for (int lanes = 1; lanes <= 2; lanes++)
      UNROLL for (int j = 0; j < 4; j++) {
        if (j & lanes) continue;
        const bool upper = lane_index() & lanes;
        const u32 traded = float_to_bits(shuffle_xor(bits_to_float(upper ? pairs.at[j] : pairs.at[j + lanes]), lanes));
        pairs.at[j] = upper ? traded : pairs.at[j];
        pairs.at[j + lanes] = upper ? pairs.at[j + lanes] : traded;
      }
    UNROLL for (int j = 0; j < 4; j++) steps[j / 2].at[half + j % 2 * 2] = pairs.at[j];
  }
};

using Dots = Fragment<16, Mma>;

// a b^T, added up as the main kernel does it. Where a row attends to one key alone, dP and delta then cancel exactly.
// `refine` may change a lane's pairs of a, given those of b. Its branch also keeps ptxas from delaying the loads.
template <int COLUMNS, class Refine> DEVICE Dots dot_rows(RowPair a, RowPair b, bool refines, Refine refine) {
  constexpr int AT_ONCE = 128;  // columns whose loads are under way together
  Dots dots = {};
  UNROLL for (int first = 0; first < COLUMNS; first += AT_ONCE) {
    Words of_a[AT_ONCE / 32][2], of_b[AT_ONCE / 32][2];
    UNROLL for (int i = 0; i < AT_ONCE / 32 && first + 32 * i < COLUMNS; i++)
      UNROLL for (int half = 0; half < 2; half++)
        of_a[i][half] = a.load<COLUMNS>(first + 32 * i, half), of_b[i][half] = b.load<COLUMNS>(first + 32 * i, half);
    if (refines)
      UNROLL for (int i = 0; i < AT_ONCE / 32 && first + 32 * i < COLUMNS; i++)
        UNROLL for (int half = 0; half < 2; half++)
          of_a[i][half] = refine(first + 32 * i, half, of_a[i][half], of_b[i][half]);
    UNROLL for (int i = 0, column = first; i < AT_ONCE / 32 && column < COLUMNS; i++, column += 32) {
      RowOperands left, right;
      UNROLL for (int half = 0; half < 2; half++) left.take(half, of_a[i][half]), right.take(half, of_b[i][half]);
      UNROLL for (int step = 0; step < 2 && column + 16 * step < COLUMNS; step++)
        UNROLL for (int half = 0; half < 2; half++)
          multiply(dots.at + 4 * half, left.steps[step].at, right.steps[step].at[half], right.steps[step].at[half + 2]);
    }
  }
  return dots;
}

template <int COLUMNS> DEVICE Dots dot_rows(RowPair a, RowPair b) {
  return dot_rows<COLUMNS>(a, b, false, [](int, int, Words of_a, Words) { return of_a; });
}

// Eight columns of the output, without the weights' gain, as rounded values and what remains of them. The rest's
// product with dO is added to `rest`.
DEVICE Words split_output(const Params &params, Words pairs, u64 residuals, Words d_out, float &rest) {
  constexpr bool HAS_GAIN = false;
  const float loss = weight_gain(params) == 0.f ? 0.f : 1 / weight_gain(params);
  UNROLL for (int j = 0; j < 4; j++) {
    float exact[2];
    UNROLL for (int i = 0; i < 2; i++)
      exact[i] = with_residual(unpack_pair<FORMAT>(pairs.at[j], i), residuals >> j / 2 * 32, j % 2 * 2 + i) * loss;
    if (HAS_GAIN) pairs.at[j] = pack_pair<FORMAT>(exact[0], exact[1]);
    UNROLL for (int i = 0; i < 2; i++) {
      const float left = exact[i] - unpack_pair<FORMAT>(pairs.at[j], i);
      // Less than a residual can tell counts as nothing, so that a row with one key gives exactly that key's value.
      if (!HAS_GAIN || fabsf(left) > fabsf(exact[i]) * (0x1.2p-24f * (1 << RESIDUAL_SHIFT)))
        rest = fmaf(left, unpack_pair<FORMAT>(d_out.at[j], i), rest);
    }
  }
  return pairs;
}

// rowsum(dO x O), in the lanes that hold the diagonal of dO O^T.
DEVICE PerRow dot_outputs(const Params &params, Place place, int rows_left) {
  const RowPair out = rows_from(params.out, place, rows_left);
  u64 residuals[(VALUE_DIM + 31) / 32][2];
  UNROLL for (int column = 0; column < VALUE_DIM; column += 32)
    UNROLL for (int half = 0; half < 2; half++) {
      const u64 from = residual_address(params, place, Mma::lane_row(half)) + out.lane_column(column);
      const bool exists = params.out_residual && out.has<VALUE_DIM>(column, half);
      residuals[column / 32][half] = exists ? global_load_eight(from) : 0;
    }
  PerRow rest = {};
  const auto split = [&](int column, int half, Words pairs, Words d_out) {
    return split_output(params, pairs, residuals[column / 32][half], d_out, rest.at[half]);
  };
  const Dots dots = dot_rows<VALUE_DIM>(out, rows_from(params.d_out, place, rows_left),
                                        false || params.out_residual, split);
  return per_row([&](int half) {
    const float dot = Mma::lane_row(0) % 2 ? dots.at[6 * half + 1] : dots.at[6 * half];
    return (dot + Mma::row_sum(rest.at[half])) * weight_gain(params);
  });
}

// ---- The kernel before: each row's statistics, and zeros wherever the main kernel adds ----

// Past this shift, float32 cannot hold an LSE to the precision of a weight.
constexpr float HUGE_SHIFT = 1024.f;

// Finds 16 rows' top scores and sums anew. It is slow, and only rows with huge scores come here.
DEVICE void renormalize(const Params &params, Block rows, u64 slot) {
  const Sequence sequence = sequence_of(params, rows);
  const RowPair queries = rows_from(params.q, query_place(params, rows), sequence.q_length - rows.row);
  const int end = key_limit(params, sequence, min(rows.row + 16, sequence.q_length) - 1);
  float top[4], sum[4] = {};  // for this lane's four query rows
  UNROLL for (float &value : top) value = -infinity();
  const auto join = [&](int j, float other_top, float other_sum) {
    const float higher = fmaxf(top[j], other_top);
    if (higher == -infinity()) return;
    sum[j] = sum[j] * fast_exp2((top[j] - higher) * params.scale_log2) +
        other_sum * fast_exp2((other_top - higher) * params.scale_log2);
    top[j] = higher;
  };
  Features features;
  ROLLED for (int key = key_start(params, sequence, rows.row) / 16 * 16; key < end; key += 16) {
    const Place keys = key_place(params, rows, kv_head_of(params, rows.head), key);
    Dots scores = dot_rows<HEAD_DIM>(rows_from(params.k, keys, sequence.kv_length - key), queries);
    WarpKeys warp_keys;
    warp_keys.take(params, rows, key);
    const Places at = {params, rows, warp_keys, 0};
    features.modify(at, scores), make_scale_positive(params, scores), mask(at, scores);
    UNROLL for (int i = 0; i < Dots::SIZE; i++) join(Dots::rank_in_row(i), scores.at[i], 1.f);
  }
  UNROLL for (int j = 0; j < 4; j++) {
    if (lane_index() < 4)
      features.extra_logits(params, rows.head, [&](float logit) { join(j, logit / fabsf(params.scale), 1.f); });
    UNROLL for (int lanes = 4; lanes < 32; lanes *= 2) join(j, shuffle_xor(top[j], lanes), shuffle_xor(sum[j], lanes));
    const int row = j / 2 * 8 + Mma::lane_column() + j % 2;
    if (lane_index() >= 4 || !row_exists(params, rows, row) || !(fabsf(top[j]) < infinity())) continue;
    store_float(slot + statistic_offset(TOP, (rows.row + row) % BLOCK_M), 0, top[j]);
    store_float(slot + statistic_offset(SHIFT, (rows.row + row) % BLOCK_M), 0, fast_log2(sum[j]));
  }
}

// The lane that holds a row's place on the diagonal of dO O^T sees to that row.
DEVICE void write_statistics(const Params &params, Block rows, u64 slot) {
  const Place place = query_place(params, rows);
  const int rows_left = row_count(params, rows) - rows.row, warp = thread_index() / 32;
  const auto of_rows = [&](u64 tensor, float absent) {
    return per_row([&](int half) {
      const int row = Mma::lane_row(half);
      return tensor && row < rows_left ? load_float(tensor, lse_index(params, rows, row)) : absent;
    });
  };
  const PerRow lses = of_rows(params.lse, infinity()), d_lses = of_rows(params.d_lse, 0.f);
  const PerRow dots = rows_left > 0 ? dot_outputs(params, place, rows_left) : PerRow{};
  float share = 0.f, deltas[2] = {};
  bool huge = false;
  UNROLL for (int half = 0; half < 2; half++) {
    if (lane_index() / 8 != lane_index() % 4) continue;
    const float delta = dots.at[half] - d_lses.at[half], lse = lses.at[half];
    const bool keyless = fabsf(lse) == infinity();
    if (!keyless) Features().on_delta(params, rows.head, lse, delta, share);
    huge |= !keyless && fabsf(lse) > HUGE_SHIFT / LOG2_E;
    const u32 row = 16 * warp + Mma::lane_row(half);
    store_float(slot + statistic_offset(SHIFT, row), 0, keyless ? infinity() : lse * LOG2_E);
    store_float(slot + statistic_offset(TOP, row), 0, 0.f);
    deltas[half] = keyless ? 0.f : delta;
  }
  UNROLL for (int half = 0; half < 2; half++)
    if (lane_index() / 8 == lane_index() % 4)
      store_float(slot + statistic_offset(DELTA, 16 * warp + Mma::lane_row(half)), 0, deltas[half]);
  UNROLL for (int lanes = 1; lanes < 32; lanes *= 2) share += shuffle_xor(share, lanes);
  if (lane_index() == 0) store_float(slot + ROW_SHARES, warp, share);
  warp_sync();
  if (warp_any(huge) && params.scale != 0) renormalize(params, rows, slot);
}

// Its speed is that of the loads under way.
constexpr u32 RESIDENT_THREADS = VALUE_DIM <= 64 ? 768 : VALUE_DIM <= 128 ? 512 : 256;

KERNEL(SLOT_THREADS, RESIDENT_THREADS / SLOT_THREADS) void flasht_prepare(ARGUMENT(Params) params) {
  await_predecessor(params);
  Deal::open(params);
  Block tile;
  if (cta_index() < slot_count(params)) {
    // A row's heads are neighbours in memory, and the first rows end up in L2.
    const u32 index = (cta_index() % params.heads + 1) * slots_per_head(params) - 1 - cta_index() / params.heads;
    const u64 slot = slot_address(params, index);
    const Block block = block_in_slot(params, index);
    write_statistics(params, block.down(thread_index() / 32 * 16), slot);
    for (u32 at = RANKS + 16 * thread_index(); at < SLOT_BYTES; at += 16 * SLOT_THREADS)
      global_store_if(true, slot + at, {});
  } else if (find_split_tile(params, cta_index() - slot_count(params), tile)) {
    KeySums(params, tile, tile.row).clear();
  }
  // Another call that waits for one of these counts must learn that it was cleared.
  if (thread_index() == 0) stamp_workspace(params);
}

// ---- Results: dK and dV leave from registers, into their tensors or a split tile's sums ----

struct GradientRows {
  const Tensor &tensor;
  const Place place;
  const int rows_left, first_column, end_column;
  const u32 staging;  // 16 rows of this warp's own

  DEVICE u32 buffer() const { return staging; }
  DEVICE bool has(int row, int column) const { return row < rows_left && first_column + column < end_column; }
  DEVICE u64 address(int row, int column) const {
    return row_address(tensor, place, row) + 2 * (first_column + column);
  }
};

template <int COLUMNS> DEVICE void store_gradient(GradientRows to, const Fragment<COLUMNS> &values, float factor) {
  store_fragment<COLUMNS>(StagedWriter<GradientRows>{to}, values, PerRow::all(factor));
}

DEVICE GradientRows query_rows(const Params &params, Block rows, int first_column, u32 staging) {
  return {params.d_q, query_place(params, rows), row_count(params, rows) - rows.row, first_column, HEAD_DIM, staging};
}

// 16 keys from `key` on.
DEVICE GradientRows key_rows(const Params &params, const Tensor &tensor, Block sequence, int key, int first_column,
                             int end_column, u32 staging) {
  return {tensor, key_place(params, sequence, sequence.head, key), sequence_of(params, sequence).kv_length - key,
          first_column, end_column, staging};
}

// What a warp has of a tile: 16 keys from `key` on, and one slice of the columns.
struct KeyResults {
  const Params &params;
  const KeyTile &tile;
  const int key, slice;
  const u32 staging;

  template <int COLUMNS> DEVICE void put_d_k(const Fragment<COLUMNS> &d_k, float gain) const {
    put<HEAD_DIM, false>(params.d_k, d_k, params.gradient_scale / gain);
  }
  template <int COLUMNS> DEVICE void put_d_v(const Fragment<COLUMNS> &d_v) const {
    put<VALUE_DIM, true>(params.d_v, d_v, weight_gain(params));
  }

  template <int END, bool IS_D_V, int COLUMNS>
  DEVICE void put(const Tensor &tensor, const Fragment<COLUMNS> &values, float factor) const {
    const int first_column = slice * COLUMNS;
    if (!is_split(params, tile))
      return store_gradient(key_rows(params, tensor, tile.sequence, tile.first_key + key, first_column, END, staging),
                            values, factor);
    const KeySums sums(params, tile.sequence, tile.first_key);
    const Sums<END> to = {IS_D_V ? sums.d_v().address : sums.d_k().address, BLOCK_N};
    UNROLL for (int column = 0; column < COLUMNS; column += 16)
      UNROLL for (int r = 0; r < Mma::ROWS && first_column + column < END; r++)
        add_four(to.four_at(key, first_column + column / 64 * 64, column % 64, r), four_of(values, column, r, factor));
  }
};

// ---- The kernel after: rounds the sums into the gradients ----

// A warp's 16 rows, from `row` on, with few columns at a time, so that many warps fit on an SM.
template <int COLUMNS, int PIECE, int FIRST = 0>
DEVICE void round_sums(Sums<COLUMNS, PIECE> sums, int row, bool were_written, GradientRows to, float factor) {
  constexpr int AT_ONCE = COLUMNS - FIRST < 64 ? COLUMNS - FIRST : 64;
  Fragment<AT_ONCE> values;
  sums.load(values, row, FIRST);
  if (!were_written) values = {};
  store_gradient({to.tensor, to.place, to.rows_left, FIRST, COLUMNS, to.staging}, values, factor);
  if constexpr (FIRST + AT_ONCE < COLUMNS)
    round_sums<COLUMNS, PIECE, FIRST + AT_ONCE>(sums, row, were_written, to, factor);
}

DEVICE u32 warp_staging() { return shared_base() + thread_index() / 32 * 16 * 128; }

DEVICE bool is_spoiled(const Params &params) { return global_load_latest(stamp_address(params)) != (u32)params.call; }

DEVICE u32 tiles_visiting(const Params &params, Block block) {
  const Sequence sequence = sequence_of(params, block);
  const int end = tiles_holding(key_limit(params, sequence, min(block.row + BLOCK_M, sequence.q_length) - 1));
  return max(end - key_start(params, sequence, block.row) / BLOCK_N, 0);
}

DEVICE void round_query_gradients(const Params &params, u32 index) {
  const Block block = block_in_slot(params, index), rows = block.down(thread_index() / 32 * 16);
  if (!row_exists(params, rows, 0)) return;
  const u64 slot = slot_address(params, index);
  const u32 tiles = tiles_visiting(params, block);
  if (!global_poll_count(slot + RANKS, tiles)) await_previous_kernel();
  warp_sync();
  const bool were_written = tiles > 0;
  round_sums(query_sums(params, block), rows.row - block.row, were_written, query_rows(params, rows, 0, warp_staging()),
             is_spoiled(params) ? not_a_number() : params.gradient_scale / gain_in(slot));
}

DEVICE void round_key_gradients(const Params &params, Block tile) {
  const KeySums sums(params, tile, tile.row);
  const float factor = is_spoiled(params) ? not_a_number() : 1.f;
  ROLLED for (int key = thread_index() / 32 * 16; key < BLOCK_N; key += SLOT_THREADS / 2) {
    const auto rows_of = [&](const Tensor &tensor) {
      return key_rows(params, tensor, tile, tile.row + key, 0, 0, warp_staging());
    };
    round_sums(sums.d_k(), key, true, rows_of(params.d_k), factor);
    round_sums(sums.d_v(), key, true, rows_of(params.d_v), factor);
  }
}

// Blocks are rounded in about the order in which they become whole.
DEVICE u32 slot_to_round(const Params &params, u32 index) {
  const u32 blocks = blocks_in(params, params.q_length), per_kv_head = blocks * params.group_size;
  const u32 whole = params.batch * params.kv_heads - params.split_heads, kv_head = index / per_kv_head;
  Work::Group group = {whole, (u32)params.split_heads, 1};
  if (kv_head < whole)
    group = Work::group_of(params, kv_head, whole, tiles_holding(params.kv_length), params.q_length, !params.split_heads);
  index -= group.first * per_kv_head;
  const u32 heads = group.size * params.group_size, head = group.first * params.group_size + index % heads;
  return head % params.heads * slots_per_head(params) + head / params.heads * blocks + (blocks - 1 - index / heads);
}

// It starts on the SMs that the main kernel leaves. The last CTAs wait for that kernel's end, and so does the call.
KERNEL(SLOT_THREADS, 768 / SLOT_THREADS) void flasht_finish(ARGUMENT(Params) params) {
  const u32 closers = min(cta_count(), 64u), from_last = cta_count() - 1 - cta_index();
  let_next_kernel_start();
  if (cta_index() < slot_count(params)) round_query_gradients(params, slot_to_round(params, cta_index()));
  if (cta_index() < slot_count(params) && from_last >= closers) return;

  await_predecessor(params);
  Block tile;
  if (cta_index() >= slot_count(params) && find_split_tile(params, from_last, tile)) round_key_gradients(params, tile);
  if (from_last >= closers) return;
  Features().finish(params, from_last, closers);
  if (is_spoiled(params))
    give_up_workspace(params), spoil_results(params, thread_index(), SLOT_THREADS, from_last, closers);
}

// ---- Rounding: the weights wait for dP rounded, which leaves it their registers ----

DEVICE Operands rounded(const Scores &values) {
  Operands pairs;
  values.round(pairs);
  return pairs;
}

DEVICE Scores widened(const Operands &pairs) {
  Scores values;
  UNROLL for (int i = 0; i < Scores::SIZE; i++) values.at[i] = unpack_pair<FORMAT>(pairs.at[i / 2], i % 2);
  return values;
}

// For dV.
DEVICE Operands rounded_if_kept(Places at, Features &features, Scores weights) {
  UNROLL for (int step = 0; step < WARP_ROWS / 16; step++) features.zero_dropped(at, step, weights);
  return rounded(weights);
}

// For dS. Derivatives can join the weights at once, unless a feature needs dS without them.
DEVICE Operands hold(Scores &weights, Scores &derivatives) {
  UNROLL for (int i = 0; true && i < Scores::SIZE; i++)
    weights.at[i] *= derivatives.at[i], derivatives.at[i] = 1.f;
  Operands held = rounded(weights);
  pin(held.at);
  return held;
}

constexpr int CONSUMER_WARPS = BLOCK_N / 16;

DEVICE const TensorMap &q_map(const Params &params) { return params.q_map; }
DEVICE const TensorMap &k_map(const Params &params) { return params.k_map; }
DEVICE const TensorMap &v_map(const Params &params) { return params.v_map; }
DEVICE const TensorMap &d_out_map(const Params &params) { return params.d_out_map; }

// Brings a box of `size` rows as far as L2.
DEVICE void prefetch_box(const TensorMap &map, Run from, int, int column) {
  tma_prefetch(map, column, from.row, from.head, from.batch);
}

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

// ---- Products ----

// An operand in shared memory with the 128-byte swizzle. `gap` separates its 64-column chunks.
struct Operand {
  u32 word;

  static DEVICE Operand at(u32 address, u32 gap = 0) { return {(address & 0x3ffff) / 16 + (gap << 12)}; }
  DEVICE u64 descriptor(u32 bytes_on = 0, int gap_change = 0) const {
    constexpr u64 SWIZZLE_128 = 1ull << 62, EIGHT_ROWS_APART = u64(1024 / 16) << 32;
    constexpr u64 VERSION = 0;
    return VERSION | SWIZZLE_128 | EIGHT_ROWS_APART | u32(word + bytes_on / 16 + gap_change * 4096);
  }
};

// Where columns 16 x step onward of a K-major tile begin.
template <class Tiles> DEVICE constexpr u32 step_offset(int step) {
  return step / 4 * Tiles::CHUNK_GAP + step % 4 * 32;
}

// In any other tile a step is 16 rows.
[[maybe_unused]] constexpr int STEP_BYTES = 16 * 128;

// A warpgroup's 64 rows of K or V, with the first HELD columns in registers.
template <class Tiles, int COLUMNS, int HELD = 0> struct Keys : Tiles {
  Words held[HELD / 16 + 1];

  DEVICE void take(int warp_key) {
    this->await_full();
    UNROLL for (int step = 0; step < HELD / 16; step++) {
      const u32 chunk = this->tile() + step / 4 * Tiles::CHUNK_GAP + warp_key * 128;
      held[step] = load_matrices(chunk + swizzled(lane_index() % 16, step % 4 * 2 + lane_index() / 16));
    }
  }

  // Times the block's rows of Q or dO.
  template <class Rows> DEVICE void issue(Scores &product, int warp_key, const Rows &rows) const {
    const Operand a = Operand::at(this->tile() + warp_key / 64 * 64 * 128), b = Operand::at(rows.tile());
    wgmma_fence();
    if (HELD > 0) wgmma_fresh<BF16, 64, K_MAJOR>(product.at, held[0].at, b.descriptor());
    else wgmma_fresh<BF16, 64, K_MAJOR>(product.at, a.descriptor(), b.descriptor());
    UNROLL for (int step = 1; step < (COLUMNS + 15) / 16; step++) {
      const u64 right = b.descriptor(step_offset<Rows>(step));
      if (step < HELD / 16) wgmma<BF16, 64, K_MAJOR>(product.at, held[step].at, right, true);
      else wgmma<BF16, 64, K_MAJOR>(product.at, a.descriptor(step_offset<Tiles>(step)), right, true);
    }
    wgmma_commit();
  }
};

// In parts of 128 columns: ptxas fits each instruction into the registers that a thread has at launch.
template <int COLUMNS, class Rows> DEVICE void issue_sum(Fragment<COLUMNS> &sum, const Operands &a, const Rows &rows) {
  const Operand b = Operand::at(rows.tile(), Rows::CHUNK_GAP);
  wgmma_fence();
  UNROLL for (int step = 0; step < BLOCK_M / 16; step++) {
    const u32 *left = a.at + 4 * step;
    wgmma<FORMAT, (COLUMNS < 128 ? COLUMNS : 128), N_MAJOR>(sum.at, left, b.descriptor(step * STEP_BYTES), true);
    if constexpr (COLUMNS > 128)
      wgmma<FORMAT, COLUMNS - 128, N_MAJOR>(
          sum.at + 64, left, b.descriptor(step * STEP_BYTES + 2 * Rows::CHUNK_GAP), true);
  }
  wgmma_commit();
}

// dS K, for 64 rows and one chunk of columns.
DEVICE void issue_piece(Piece &piece, u32 gradients, u32 keys) {
  const Operand a = Operand::at(gradients), b = Operand::at(keys);
  wgmma_fence();
  wgmma_fresh<BF16, 64, N_MAJOR>(piece.at, MMajor{a.descriptor()}, b.descriptor());
  UNROLL for (int step = 1; step < BLOCK_N / 16; step++)
    wgmma<BF16, 64, N_MAJOR>(
        piece.at, MMajor{a.descriptor(step * STEP_BYTES)}, b.descriptor(step * STEP_BYTES), true);
  wgmma_commit();
}

// ==== The sweep for dQ, dK and dV ====

namespace for_all {

// ---- Pipeline: a tile of keys stays while the blocks of rows go round ----

constexpr bool HAS_D_K = true, HAS_D_V = true;  // dQ comes with dK

using QRing = TileRing<2, 198192, 65536, BLOCK_M, 2>;
using DOutRing = TileRing<2, 198224, 98304, BLOCK_M, 2>;
using KRing = TileRing<1, 198256, 0, BLOCK_N, 2>;
using VRing = TileRing<1, 198272, 32768, BLOCK_N, 2>;
using GradientRing =
    TileRing<2, 198288, 131072, BLOCK_N, BLOCK_M / 64>;  // dS
using PieceRing = Ring<2, 198320>;  // dQ
constexpr int SENDERS = 3;
using BatonRing = Ring<SENDERS, 198384>;

// They come and go with Q.
DEVICE Statistics statistics_beside(const QRing &q) {
  return {shared_base() + 196608 + q.stage * STATISTICS_BYTES};
}

// A work item names a tile and a part. A negative first key means that none is left.
struct WorkQueue : Ring<2, 198352> {
  DEVICE u32 word(int index) const { return shared_base() + 198144 + 4 * (6 * stage + index); }

  DEVICE void post(KeyTile tile) {
    await_free();
    shared_store_word(word(0), tile.sequence.batch);
    shared_store_word(word(1), tile.sequence.head);
    shared_store_word(word(2), tile.first_key);
    shared_store_word(word(3), tile.part.row);
    shared_store_word(word(4), tile.part.head);
    shared_store_word(word(5), tile.part.visits);
    mbarrier_arrive_if(true, full());
    advance();
  }

  DEVICE bool take(KeyTile &tile) {
    await_full();
    tile = {};
    tile.sequence.batch = warp_uniform(shared_load_word(word(0)));
    tile.sequence.head = warp_uniform(shared_load_word(word(1)));
    tile.first_key = warp_uniform(shared_load_word(word(2)));
    tile.part.row = warp_uniform(shared_load_word(word(3)));
    tile.part.head = warp_uniform(shared_load_word(word(4)));
    tile.part.visits = warp_uniform(shared_load_word(word(5)));
    release();
    return tile.first_key >= 0;
  }
};

DEVICE void init_rings() {
  QRing().init(), DOutRing().init();
  if (!HAS_D_K) return KRing().init(), WorkQueue().init();
  KRing().init(4), VRing().init(), GradientRing().init(4, CONSUMER_WARPS);
  PieceRing().init(1, 4), BatonRing().init(), WorkQueue().init(CONSUMER_WARPS + 4 + SENDERS);
}

// ---- Loader: one warp takes tiles from the scheduler, and its first lane loads them and their blocks of rows ----

struct Loader {
  const Params &params;
  QRing q;
  DOutRing d_out;
  KRing k;
  VRing v;

  DEVICE void load_rows(Block rows) {
    const Run place = query_place(params, rows);
    const u32 statistics = statistics_beside(q).address, barrier = q.full();
    q.load(q_map(params), place, 0, STATISTICS_BYTES);
    bulk_load(statistics, barrier, slot_of(params, rows), STATISTICS_BYTES);
    d_out.load(d_out_map(params), place);
  }

  // A single stage is busy until the tile before has ended. Meanwhile this one can get as far as L2.
  DEVICE void prefetch_keys(Run keys) const {
    if (KRing::SIZE > 1) return;
    UNROLL for (int column = 0; column < HEAD_DIM; column += 64) prefetch_box(k_map(params), keys, BLOCK_N, column);
    UNROLL for (int column = 0; HAS_D_K && column < VALUE_DIM; column += 64)
      prefetch_box(v_map(params), keys, BLOCK_N, column);
  }

  DEVICE void load_keys(Run keys) {
    if (HAS_D_K) v.load(v_map(params), keys);
    k.load(k_map(params), keys);
  }
};

DEVICE void load_tiles(const Params &params, int sweep) {
  const bool leader = lane_index() == 0;
  Loader loader = {params};
  Scheduler scheduler = {{sweep}};
  ROLLED for (WorkQueue queue;;) {
    KeyTile tile = {{}, -1};
    if (scheduler.next(params, tile) && has_nothing_to_do(params, tile)) continue;
    if (leader) queue.post(tile);
    if (tile.first_key < 0) return;
    Visits visits(params, tile);
    if (!visits.next(params)) continue;
    if (leader) {
      const Run keys = key_place(params, tile.sequence, tile.sequence.head, tile.first_key);
      loader.prefetch_keys(keys), loader.load_rows(visits.rows), loader.load_keys(keys);
    }
    ROLLED for (warp_sync(); visits.next(params); warp_sync())
      if (leader) loader.load_rows(visits.rows);
  }
}

// ---- Key owners: each warpgroup has 64 of the tile's keys. They do not wait for each other, so that one's vector
// work runs under the other's products ----

// dV runs beside the vector work where it takes the same weights as dS does. Otherwise it goes first.
constexpr bool D_V_OVERLAPS = HAS_D_V && true;
constexpr bool D_V_LEADS = HAS_D_V && !D_V_OVERLAPS;

struct KeyOwner {
  const Params &params;
  const int warp_key;
  WarpKeys keys;
  QRing q;
  DOutRing d_out;
  Keys<KRing, HEAD_DIM, 0> k;
  Keys<VRing, VALUE_DIM> v;
  GradientRing d_s;
  Features features;
  Fragment<HEAD_DIM> d_k;
  Fragment<VALUE_DIM> d_v;
  float gain = 1.f;

  DEVICE KeyOwner(const Params &params, int warp) : params(params), warp_key(16 * warp) {}

  // One block of rows.
  DEVICE void visit(const Visits &visits) {
    const Places at = {params, visits.rows, keys, visits.list_entry()};
    Scores weights, d_p;
    Scores derivatives = compute_weights(at, weights);
    if constexpr (!HAS_D_K) return add_d_v_alone(at, weights);

    change_gain(d_k, gain, statistics_beside(q).gain());
    gain = statistics_beside(q).gain();
    Operands held, unused, gradients;
    compute_d_p(at, weights, derivatives, held, d_p);
    differentiate(at, features, statistics_beside(q)[DELTA], gain, widened(held), d_p, derivatives, unused, gradients);
    pin(gradients.at);

    share_operands(d_s.tile(), warp_key, 0, gradients);  // for dQ
    issue_sum(d_k, gradients, q);
    fence_async_proxy();
    d_s.publish();
    if (D_V_OVERLAPS) wgmma_wait<1>(), pin(held.at), d_out.release();
    wgmma_wait<0>(), pin(d_k.at);
    if (HAS_D_V) pin(d_v.at);
    pin(gradients.at);
    q.release();
  }

  // Returns the modifiers' derivatives.
  DEVICE Scores compute_weights(Places at, Scores &weights) {
    q.await_full();
    k.issue(weights, warp_key, q);
    q.await_full();  // again, to end the basic block: ptxas would put what follows between the products
    const Normalizer normalizer(statistics_beside(q));
    features.begin_tile(at);
    wgmma_wait<0>(), pin(weights.at);
    return recompute_weights(at, features, normalizer, weights);
  }

  DEVICE void issue_d_v(Operands &kept) {
    pin(kept.at);
    d_out.await_full();
    issue_sum(d_v, kept, d_out);
  }

  // Issues dV on the way, if this sweep has it.
  DEVICE void compute_d_p(Places at, Scores &weights, Scores &derivatives, Operands &held, Scores &d_p) {
    Operands kept;
    if (D_V_LEADS) kept = rounded_if_kept(at, features, weights);
    held = hold(weights, derivatives);
    if (D_V_LEADS) issue_d_v(kept), wgmma_wait<0>(), pin(kept.at);

    d_out.await_full();
    v.issue(d_p, warp_key, d_out);
    if (D_V_OVERLAPS) issue_sum(d_v, held, d_out);
    d_s.await_free();
    if (D_V_OVERLAPS) wgmma_wait<1>();
    else wgmma_wait<0>(), d_out.release();
    pin(d_p.at);
  }

  DEVICE void add_d_v_alone(Places at, const Scores &weights) {
    Operands kept = rounded_if_kept(at, features, weights);
    issue_d_v(kept);
    q.release();
    wgmma_wait<0>(), pin(d_v.at), pin(kept.at);
    d_out.release();
  }

  DEVICE void visit_all(KeyTile tile) {
    Visits visits(params, tile);
    if (!visits.next(params)) return;
    keys.take(params, tile.sequence, tile.first_key + warp_key);
    if (HAS_D_K) v.take(warp_key);
    k.take(warp_key);
    ROLLED do visit(visits);
    while (visits.next(params));
    features.end_visits(params);
    if (HAS_D_K) v.release(), k.advance();  // dQ is the last to need K
    else k.release();
  }

  DEVICE void run() {
    KeyTile tile;
    ROLLED for (WorkQueue queue; queue.take(tile);) {
      if (HAS_D_K) d_k = {}, pin(d_k.at);
      if (HAS_D_V) d_v = {}, pin(d_v.at);
      visit_all(tile);
      if (HAS_D_K) d_s.await_free();  // results leave through the rows that this warp's next dS will take
      const KeyResults results = {params, tile, warp_key, 0, d_s.tile() + warp_key * 128};
      if (HAS_D_K) results.put_d_k(d_k, gain);
      if (HAS_D_V) results.put_d_v(d_v);
      warp_sync();  // or ptxas takes the loop for divergent, and gives up its uniform registers
    }
  }
};

// ---- Queries: a warpgroup turns each visit's dS into pieces of dQ, and senders add those to the block's sums ----

constexpr int PIECES = BLOCK_M / 64 * PIECES_ACROSS;

DEVICE u32 piece_buffer(const PieceRing &pieces) {
  return shared_base() + 163840 + pieces.stage * 64 * 4 * QuerySums::WIDEST;
}

// As it will lie among the sums.
DEVICE void stage_piece(u32 buffer, int warp, int width, const Piece &piece) {
  UNROLL for (int column = 0; column < PIECE_COLUMNS; column += 16)
    UNROLL for (int r = 0; r < Mma::ROWS; r++)
      if (column < width)
        shared_store(buffer + offset_of_four(width, 8 * warp + 4 * r + lane_index() / 8, column),
                     bits_of(four_of(piece, column, r)));
}

DEVICE void compute_query_gradients(const Params &params, int warp) {
  KRing k;
  GradientRing d_s;
  PieceRing pieces;
  KeyTile tile;
  ROLLED for (WorkQueue queue; queue.take(tile);) {
    Visits visits(params, tile);
    ROLLED for (bool more = visits.next(params); more;) {
      more = visits.next(params);
      k.await_full(), d_s.await_full();
      ROLLED for (int index = 0; index < PIECES; index++) {
        Piece piece;
        issue_piece(piece, d_s.tile() + index / PIECES_ACROSS * GradientRing::CHUNK_GAP,
                    k.tile() + index % PIECES_ACROSS * KRing::CHUNK_GAP);
        pieces.await_free();
        wgmma_wait<0>();
        pin(piece.at);
        if (index == PIECES - 1) {
          d_s.release();
          if (!more) k.release();
        }
        stage_piece(piece_buffer(pieces), warp, QuerySums::width(index % PIECES_ACROSS * PIECE_COLUMNS), piece);
        fence_async_proxy();
        pieces.publish();
      }
    }
  }
}

// ---- Senders: they add pieces of dQ to a block's sums, by bulk copies ----

DEVICE void send_pieces(PieceRing pieces, QuerySums sums, bool is_first) {
  ROLLED for (int index = 0; index < PIECES; index++, pieces.advance()) {
    const int row = index / PIECES_ACROSS * 64, column = index % PIECES_ACROSS * PIECE_COLUMNS;
    const int bytes = 4 * min(sums.rows - row, 64) * sums.width(column);
    pieces.await_full();
    if (bytes > 0 && is_first) bulk_store(sums.at(row, column), piece_buffer(pieces), bytes);
    if (bytes > 0 && !is_first) bulk_add(sums.at(row, column), piece_buffer(pieces), bytes);
    tma_await_buffers();
    mbarrier_arrive_if(true, pieces.free());
  }
}

// The first tile that visits a block stores its share, so no sum needs zeroing, and the others wait for that. Each
// tile counts itself, which tells the kernel after when the block is whole.
// Waiting for the tile before and admitting the next are both slow, so several warps send. A baton goes round them.
DEVICE void send_query_gradients(const Params &params, int sender) {
  BatonRing baton;
  PieceRing pieces;
  KeyTile tile;
  mbarrier_arrive_if(sender == 0 && lane_index() == 0, baton.full());
  ROLLED for (WorkQueue queue; queue.take(tile);)
    ROLLED for (Visits visits(params, tile); visits.next(params);) {
      BatonRing next = baton;
      next.advance();
      if (baton.stage == sender && elect_one()) {
        const u64 slot = slot_of(params, visits.rows);
        const QuerySums sums = query_sums(params, visits.rows);
        const u32 rank = visits.rank(params);
        if (rank > 0) await_rank(params, slot + RANKS, IN_ORDER ? rank : 1);
        baton.await_full();
        send_pieces(pieces, sums, rank == 0);
        mbarrier_arrive_if(true, next.full());
        tma_await_stores(), global_count_up(slot + RANKS);
      }
      warp_sync();
      baton = next;
      UNROLL for (int i = 0; i < PIECES; i++) pieces.advance();
    }
}

// Persistent: one CTA for each SM. The first two warpgroups own the keys, and the last loads.
KERNEL(512, 1) void flasht_backward_bf16_d128_causal(ARGUMENT(Params) params) {
  constexpr int LOADER = 12;
  const int warp = warp_uniform(thread_index() / 32);
  if (thread_index() == 0) init_rings();
  if (thread_index() == 32) {
    prefetch_tensor_map(params.q_map);
    prefetch_tensor_map(params.k_map);
    prefetch_tensor_map(params.d_out_map);
    prefetch_tensor_map(params.v_map);
  }
  fence_async_proxy();
  cta_sync();
  await_previous_kernel();
  let_next_kernel_start();

  if (warp < CONSUMER_WARPS) {
    grow_registers<208>();
    KeyOwner(params, warp).run();
  } else if (warp < LOADER) {
    shrink_registers<64>();
    compute_query_gradients(params, warp - CONSUMER_WARPS);
  } else {
    shrink_registers<32>();
    if (warp == LOADER) load_tiles(params, 0);
    else send_query_gradients(params, warp - LOADER - 1);
  }
}

}  // namespace for_all
