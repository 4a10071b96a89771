// FlashT attention, forward: bf16, head dimension 128, value dimension 128, causal.
// Generated; edit the templates instead. Compile as C++17 for sm_90a.
// family=hopper block_m=128 block_n=128 stages=2 q_stages=1 q_registers=128
// max=frozen row_sum=ones exp2_poly=0 turns=both deal=dynamic l2_mib=16
// decode=off rounding=after bank_keys=1024 v_ahead=0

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

DEVICE void barrier_arrive(u32 id, u32 threads) {
  asm volatile("bar.arrive %0, %1;" ::"r"(id), "r"(threads) : "memory");
}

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

DEVICE void tma_store(const TensorMap &map, u32 from, int column, int row, int head, int batch) {
  asm volatile("cp.async.bulk.tensor.4d.global.shared::cta.bulk_group [%0, {%2, %3, %4, %5}], [%1];"
               "cp.async.bulk.commit_group;"
               ::"l"(&map), "r"(from), "r"(column), "r"(row), "r"(head), "r"(batch) : "memory");
}

// Until this thread's stores have read their shared memory.
DEVICE void tma_await_buffers() { asm volatile("cp.async.bulk.wait_group.read 0;" ::: "memory"); }

// Until they are in global memory.
DEVICE void tma_await_stores() { asm volatile("cp.async.bulk.wait_group 0;" ::: "memory"); }

DEVICE void wgmma_fence() { asm volatile("wgmma.fence.sync.aligned;" ::: "memory"); }

DEVICE void wgmma_commit() { asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory"); }

template <int STILL_RUNNING>
DEVICE void wgmma_wait() { asm volatile("wgmma.wait_group.sync.aligned %0;" ::"n"(STILL_RUNNING) : "memory"); }

// d = a b + (accumulate ? d : 0), 64 x N x 16 (32 in e4m3). An operand in shared memory is a descriptor.
template <Format, int N, Major B, class A>
DEVICE void wgmma(float *d, A a, u64 b, bool accumulate);
template <>
DEVICE void wgmma<BF16, 128, K_MAJOR>(float *d, const u32 *a, u64 b, bool accumulate) {
  asm volatile(
      "{ .reg .pred p; setp.ne.u32 p, %69, 0;"
      "wgmma.mma_async.sync.aligned.m64n128k16.f32.bf16.bf16 {"
      "%0, %1, %2, %3, %4, %5, %6, %7, %8, %9, %10, %11, %12, %13, %14, %15, %16, %17,"
      "%18, %19, %20, %21, %22, %23, %24, %25, %26, %27, %28, %29, %30, %31, %32, %33, %34, %35,"
      "%36, %37, %38, %39, %40, %41, %42, %43, %44, %45, %46, %47, %48, %49, %50, %51, %52, %53,"
      "%54, %55, %56, %57, %58, %59, %60, %61, %62, %63},"
      "{%64, %65, %66, %67}, %68, p, 1, 1, 0; }"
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
DEVICE void wgmma<BF16, 136, N_MAJOR>(float *d, const u32 *a, u64 b, bool accumulate) {
  asm volatile(
      "{ .reg .pred p; setp.ne.u32 p, %73, 0;"
      "wgmma.mma_async.sync.aligned.m64n136k16.f32.bf16.bf16 {"
      "%0, %1, %2, %3, %4, %5, %6, %7, %8, %9, %10, %11, %12, %13, %14, %15, %16, %17,"
      "%18, %19, %20, %21, %22, %23, %24, %25, %26, %27, %28, %29, %30, %31, %32, %33, %34, %35,"
      "%36, %37, %38, %39, %40, %41, %42, %43, %44, %45, %46, %47, %48, %49, %50, %51, %52, %53,"
      "%54, %55, %56, %57, %58, %59, %60, %61, %62, %63, %64, %65, %66, %67},"
      "{%68, %69, %70, %71}, %72, p, 1, 1, 1; }"
      : "+f"(d[0]), "+f"(d[1]), "+f"(d[2]), "+f"(d[3]), "+f"(d[4]), "+f"(d[5]), "+f"(d[6]), "+f"(d[7]),
        "+f"(d[8]), "+f"(d[9]), "+f"(d[10]), "+f"(d[11]), "+f"(d[12]), "+f"(d[13]), "+f"(d[14]), "+f"(d[15]),
        "+f"(d[16]), "+f"(d[17]), "+f"(d[18]), "+f"(d[19]), "+f"(d[20]), "+f"(d[21]), "+f"(d[22]), "+f"(d[23]),
        "+f"(d[24]), "+f"(d[25]), "+f"(d[26]), "+f"(d[27]), "+f"(d[28]), "+f"(d[29]), "+f"(d[30]), "+f"(d[31]),
        "+f"(d[32]), "+f"(d[33]), "+f"(d[34]), "+f"(d[35]), "+f"(d[36]), "+f"(d[37]), "+f"(d[38]), "+f"(d[39]),
        "+f"(d[40]), "+f"(d[41]), "+f"(d[42]), "+f"(d[43]), "+f"(d[44]), "+f"(d[45]), "+f"(d[46]), "+f"(d[47]),
        "+f"(d[48]), "+f"(d[49]), "+f"(d[50]), "+f"(d[51]), "+f"(d[52]), "+f"(d[53]), "+f"(d[54]), "+f"(d[55]),
        "+f"(d[56]), "+f"(d[57]), "+f"(d[58]), "+f"(d[59]), "+f"(d[60]), "+f"(d[61]), "+f"(d[62]), "+f"(d[63]),
        "+f"(d[64]), "+f"(d[65]), "+f"(d[66]), "+f"(d[67])
      : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "l"(b), "r"((u32)accumulate));
}

// d = a b, with the old d dead.
template <Format, int N, Major B, class A>
DEVICE void wgmma_fresh(float *d, A a, u64 b);
template <>
DEVICE void wgmma_fresh<BF16, 128, K_MAJOR>(float *d, const u32 *a, u64 b) {
  asm volatile(
      "{ .reg .pred p; setp.ne.u32 p, %69, 0;"
      "wgmma.mma_async.sync.aligned.m64n128k16.f32.bf16.bf16 {"
      "%0, %1, %2, %3, %4, %5, %6, %7, %8, %9, %10, %11, %12, %13, %14, %15, %16, %17,"
      "%18, %19, %20, %21, %22, %23, %24, %25, %26, %27, %28, %29, %30, %31, %32, %33, %34, %35,"
      "%36, %37, %38, %39, %40, %41, %42, %43, %44, %45, %46, %47, %48, %49, %50, %51, %52, %53,"
      "%54, %55, %56, %57, %58, %59, %60, %61, %62, %63},"
      "{%64, %65, %66, %67}, %68, p, 1, 1, 0; }"
      : "=f"(d[0]), "=f"(d[1]), "=f"(d[2]), "=f"(d[3]), "=f"(d[4]), "=f"(d[5]), "=f"(d[6]), "=f"(d[7]),
        "=f"(d[8]), "=f"(d[9]), "=f"(d[10]), "=f"(d[11]), "=f"(d[12]), "=f"(d[13]), "=f"(d[14]), "=f"(d[15]),
        "=f"(d[16]), "=f"(d[17]), "=f"(d[18]), "=f"(d[19]), "=f"(d[20]), "=f"(d[21]), "=f"(d[22]), "=f"(d[23]),
        "=f"(d[24]), "=f"(d[25]), "=f"(d[26]), "=f"(d[27]), "=f"(d[28]), "=f"(d[29]), "=f"(d[30]), "=f"(d[31]),
        "=f"(d[32]), "=f"(d[33]), "=f"(d[34]), "=f"(d[35]), "=f"(d[36]), "=f"(d[37]), "=f"(d[38]), "=f"(d[39]),
        "=f"(d[40]), "=f"(d[41]), "=f"(d[42]), "=f"(d[43]), "=f"(d[44]), "=f"(d[45]), "=f"(d[46]), "=f"(d[47]),
        "=f"(d[48]), "=f"(d[49]), "=f"(d[50]), "=f"(d[51]), "=f"(d[52]), "=f"(d[53]), "=f"(d[54]), "=f"(d[55]),
        "=f"(d[56]), "=f"(d[57]), "=f"(d[58]), "=f"(d[59]), "=f"(d[60]), "=f"(d[61]), "=f"(d[62]), "=f"(d[63])
      : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "l"(b), "r"(0));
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

constexpr int BLOCK_M = 128;  // query rows in a block
constexpr int BLOCK_N = 128;  // keys in a tile

// Query rows from `row` on, counted within their sequence.
struct Block {
  int batch, head, row;
  int half;  // 1 or 2, if the item is only that half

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
  block.half = warp_uniform(block.half);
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

// A last wave that leaves half of the CTAs idle is split: each of its blocks makes two items, in which every other
// warpgroup works. A row's arithmetic stays the same, and nothing needs merging.
DEVICE u32 block_count(const Params &params);

DEVICE u32 first_halved(u32 blocks) {
  const u32 left = blocks % cta_count();
  return 2 * left <= cta_count() && left == blocks ? blocks - left : blocks;
}

// It is -1 for a whole block.
DEVICE int among_halves(const Params &params, u32 index) { return max(int(index - first_halved(block_count(params))), -1); }

DEVICE bool sits_out(Block block, int group) { return block.half == 2 - group % 2; }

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

  static DEVICE u32 items_in(const Params &, u32 blocks) { return 2 * blocks - first_halved(blocks); }
  static DEVICE u32 block_number(const Params &params, u32 index) { return index - (among_halves(params, index) + 1) / 2; }

  static DEVICE Item item(const Params &params, Block block, u32 index) {
    block.half = among_halves(params, index) < 0 ? 0 : 1 + among_halves(params, index) % 2;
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

struct Exp {
  static DEVICE float of(float x, int) { return fast_exp2(x); }
  static DEVICE Pair of(Pair x, int) { return {fast_exp2(x.low), fast_exp2(x.high)}; }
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

constexpr int SUM_COLUMN = 128;  // the eight columns from here on each hold the row sum
constexpr u32 ONES = 0x3f803f80;

struct Output : Fragment<136> {
  static constexpr int VALUES = Fragment<BLOCK_COLUMNS>::SIZE;  // those before any row sum
  float unit = 1.f;  // what they have yet to be multiplied by

  DEVICE void decay(Decay decay) {
    if (decay.needed) Share::scale(*this, decay);
  }
  DEVICE void scale_values(float factor) { UNROLL for (int i = 0; i < VALUES; i++) at[i] *= factor; }
  DEVICE float product_with_ones(int r) const {
    return at[index_of(r, SUM_COLUMN)];
  }
};

DEVICE u32 output_staging(Block rows) {
  return shared_base() + 196608 + (u32)rows.row % BLOCK_M * 128;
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

DEVICE const TensorMap &q_map(const Params &params) { return params.q_map; }
DEVICE const TensorMap &k_map(const Params &params) { return params.k_map; }
DEVICE const TensorMap &v_map(const Params &params) { return params.v_map; }
DEVICE const TensorMap &out_map(const Params &params) { return params.out_map; }

// Brings a box of `size` rows as far as L2.
DEVICE void prefetch_box(const TensorMap &map, Run from, int, int column) {
  tma_prefetch(map, column, from.row, from.head, from.batch);
}

// ---- Writer: the staged rows leave by TMA, 64 columns at a time ----

struct Writer {
  const Params &params;
  const Block rows;

  DEVICE u32 buffer() const { return output_staging(rows); }

  // The buffer holds this many pieces of 64 columns, which are used in rotation.
  static constexpr int PIECES = 1;
  DEVICE u32 piece(int column) const { return buffer() + column / 64 % PIECES * 16 * 128; }

  DEVICE void begin(int first_column) const {
    if (first_column / 64 % PIECES == 0) tma_await_buffers(), warp_sync();
  }

  DEVICE void put(int column, Words pairs) const { stage_pairs(piece(column), column, pairs); }

  DEVICE void send(int first_column) const {
    fence_async_proxy();
    warp_sync();
    const Run to = query_place(params, rows);
    const auto store = [&](const TensorMap &map, int down, Place at) {
      tma_store(map, piece(first_column) + down * 128, first_column_of(rows) + first_column, at.row, at.head, at.batch);
    };
    if (elect_one()) store(out_map(params), 0, to);
  }
};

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

// ---- Pipeline: rings of buffers in shared memory, between the producers and the consumers ----

constexpr int GROUPS = 2, CONSUMER_WARPS = 4 * GROUPS, THREADS = 384;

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

constexpr int Q_RINGS = 1, Q_ROWS = BLOCK_M / Q_RINGS;
using QRing = TileRing<1, 213184, 0, Q_ROWS, 2>;
using KRing = TileRing<2, 213200, 32768, BLOCK_N, 2,
                       false, AS_IS>;
using VRing = TileRing<2, 213232, 98304, BLOCK_N, 2,
                       true, AS_IS, 0>;

// A work item tells the CTA what to do next. PAUSE and STOP carry a block past the last row, which has no keys.
// STOP's head is 1 if the call has lost its workspace.
enum Order : int { COMPUTE, COMPUTE_EXACTLY, PAUSE, STOP };
struct WorkItem {
  Block block;
  int order;
};

constexpr int QUEUE_SLOTS = 4;
struct WorkQueue : Ring<QUEUE_SLOTS, 213264> {
  DEVICE u32 slot() const { return shared_base() + 212992 + 48 * stage; }
  DEVICE u32 failure_flag() const { return slot() + 32; }
  DEVICE WorkItem read() const {
    WorkItem item;
    Words words;
    words = shared_load(slot() + 0);
    item.block.batch = words.at[0];
    item.block.head = words.at[1];
    item.block.row = words.at[2];
    item.order = words.at[3];
    words = shared_load(slot() + 16);
    item.block.half = words.at[0];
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
    shared_store(slot() + 16,
                 {{(u32)item.block.half}});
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
DEVICE u32 work_wanted() { return shared_base() + 213328; }

constexpr u32 ONES_BYTES = 32768;
DEVICE u32 ones_block() { return shared_base() + 163840; }

DEVICE void init_shared_memory() {
  if (thread_index() == 0) {
    for (QRing q; q.which < Q_RINGS; q.which++) q.init(CONSUMER_WARPS / Q_RINGS);
    KRing().init(), VRing().init();
    WorkQueue().init(CONSUMER_WARPS + 0);
    mbarrier_init(work_wanted(), 1);
    for (WorkQueue queue; MAY_FAIL && queue.lap == 0; queue.advance()) shared_store_word(queue.failure_flag(), 0);
  }
  for (u32 at = 16 * thread_index(); at < ONES_BYTES; at += 16 * THREADS)
    shared_store(ones_block() + at, {{ONES, ONES, ONES, ONES}});
  fence_async_proxy();
  cta_sync();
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

// ---- Products: S = Q K^T and O += P V, issued to the tensor cores ----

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

struct Query {
  static constexpr bool IS_HELD = true;  // wholly, so that its buffer is soon free
  u32 held[32];  // the first 128 columns

  DEVICE void take(const QRing &q, int warp_row) {
    q.await_full();
    UNROLL for (int step = 0; step < 8; step++) {
      const u32 chunk = q.tile() + step / 4 * QRing::CHUNK_GAP + (u32)warp_row % Q_ROWS * 128;
      const Words words = load_matrices(chunk + swizzled(lane_index() % 16, step % 4 * 2 + lane_index() / 16));
      UNROLL for (int i = 0; i < 4; i++) held[4 * step + i] = words.at[i];
    }
  }

  DEVICE void issue_scores(Scores &scores, const QRing &q, const KRing &k, int group) const {
    const Operand keys = Operand::at(k.tile());
    wgmma_fence();
    wgmma_fresh<BF16, 128, K_MAJOR>(scores.at, held, keys.descriptor());
    UNROLL for (int step = 1; step < 8; step++)
      wgmma<BF16, 128, K_MAJOR>(scores.at, held + 4 * step, keys.descriptor(step_offset<KRing>(step)), true);
    wgmma_commit();
  }
};

DEVICE void issue_output(Output &output, const Weights &weights, const VRing &v, bool accumulate) {
  wgmma_fence();
  // The chunk after V's last holds ones, so the row sum comes with the product.
  const Operand values = Operand::at(v.tile(), VRing::CHUNK_GAP);
  UNROLL for (int step = 0; step < Weights::SIZE / 4; step++)
    wgmma<BF16, 136, N_MAJOR>(
        output.at + 0, weights.at + 4 * step, values.descriptor(step * STEP_BYTES), accumulate || step > 0);
}

// A 16-bit wgmma adds in float32, so no sums need promoting.
struct Accumulator : Output {
  DEVICE void begin_block() {}
  DEVICE void promote(const Writer &, int) {}
  template <class Rows> DEVICE void add_promoted(const Params &, Rows) {}
};

// Warpgroups may take turns on the tensor cores, so that one's softmax runs under another's products.
struct Turns {
  const int group;

  DEVICE void await() const { barrier_sync(1 + group, 256); }
  DEVICE void end() const { barrier_arrive(group == GROUPS - 1 ? 1 : 2 + group, 256); }
  DEVICE void after_scores() const {}
  DEVICE void after_values() const { end(); }
  DEVICE void skip() const { await(), end(); }
  DEVICE void start() const {
    if (group == GROUPS - 1) end();
  }
};

// ---- Consumers: each warpgroup computes 64 rows of every block ----

DEVICE void store_rows_without_keys(const Params &params, Block rows) {
  constexpr int PIECES = BLOCK_COLUMNS / 8;
  const int slice_offset = 2 * first_column_of(rows);
  ROLLED for (int i = lane_index(); i < 16 * PIECES; i += 32)
    global_store_if(row_exists(params, rows, i / PIECES),
                    query_address(params, params.out, rows, i / PIECES) + slice_offset + i % PIECES * 16, {});
  if (lane_index() < 16 && row_exists(params, rows, lane_index()))
    clear_residuals(params, query_place(params, rows.down(lane_index())));
  if (params.lse)
    UNROLL for (int r = 0; r < PerRow::SIZE; r++)
      store_lse(params, rows, r, result_of(params, rows, r, 0.f, -infinity()).lse);
}

// A wait for the next K after the softmax ends the basic block there. ptxas would otherwise lift the wait for P V over
// the softmax, and round the weights between the exponentials.
constexpr bool AWAITS_K_AHEAD = true;
constexpr bool TRUSTS_WORKSPACE = false;

struct Consumer {
  const Params &params;
  const int group, warp_row;
  const Turns turns;
  QRing q;
  KRing k;
  VRing v;
  WorkQueue unfinished;  // at the oldest item not yet given back
  Block rows;            // this warp's share of the current block
  Query query;
  Features features;
  Softmax softmax;
  Weights weights;
  Accumulator output;
  bool accumulate;  // whether `output` already belongs to the same block as `weights`

  DEVICE Consumer(const Params &params, int warp)
      : params(params), group(warp / 4), warp_row(16 * warp), turns{group}, weights(), output{}, accumulate(false) {
    if (Q_RINGS > 1) q.which = group;
  }

  // The scores and softmax of one tile, overlapped with P V for the tile before, if that is in flight.
  template <Step STEP> DEVICE void step(int tile, bool in_flight = true) {
    const auto at = [&] { return Where{params, rows, STEP, tile}; };
    if (STEP == FIRST) query.take(q, warp_row);
    if (STEP == FIRST || !AWAITS_K_AHEAD) k.await_full();
    fence_gathered_tiles(params);
    features.begin_tile(at());

    Scores scores;
    turns.await();
    query.issue_scores(scores, q, k, group);
    turns.after_scores();
    if (in_flight) issue_values();
    wgmma_commit();  // even if empty: ptxas serializes the products when a wait's count depends on a branch
    turns.after_values();

    wgmma_wait<1>(), pin(scores.at);
    k.release();
    if (Query::IS_HELD ? STEP == FIRST : tile == 0) q.release();
    const Softmax finished = softmax;
    const Decay decay = exponentiate<STEP>(at(), features, softmax, scores);
    pin(scores.at);

    if (AWAITS_K_AHEAD && tile > 0) k.await_full();
    await_values();
    if (in_flight) v.release();
    round_weights<STEP>(params, softmax, decay, scores, weights, output);
    if (STEP != FIRST) features.on_output(at(), output), output.promote({params, rows}, tile);
    features.on_weights(at(), weights);
    pin(weights.at), pin(output.at);

    if (STEP == FIRST && in_flight) finish_block(finished);
    if (STEP == FIRST) output.begin_block(), features.on_output(at(), output);
    accumulate = STEP != FIRST;
  }

  DEVICE void issue_values() {
    v.await_full(), fence_gathered_tiles(params);
    issue_output(output, weights, v, accumulate);
  }

  DEVICE void await_values() {
    wgmma_wait<0>();
    pin(output.at), pin(weights.at);
  }

  // This warp's share of the oldest item. Reading it again saves holding it in registers.
  DEVICE Block unfinished_rows() const { return warp_uniform(unfinished.read().block).down(warp_row); }

  DEVICE void finish_block(const Softmax &finished) {
    output.add_promoted(params, [&] { return unfinished_rows(); });
    const bool exact = MAY_FAIL && unfinished.read().order == COMPUTE_EXACTLY;
    if (exact) tma_await_stores();  // the failed attempt must land first
    const bool trusted = store_rows(params, unfinished_rows(), finished, output);
    if (!trusted && !exact) shared_store_word(unfinished.failure_flag(), 1);
    if (MAY_FAIL) warp_sync();
    unfinished.release();
  }

  // Ends a block when there is no next tile to overlap it with.
  DEVICE void drain() {
    issue_values();
    wgmma_commit();
    await_values();
    v.release();
    finish_block(softmax);
  }

  // Returns whether the call still has its workspace.
  DEVICE bool run() {
    turns.start();
    bool in_flight = false;  // whether the last block's final P V is still to be issued
    ROLLED for (WorkQueue queue;; queue.advance()) {
      queue.await_full();
      const WorkItem item = queue.read();
      const Block block = warp_uniform(item.block);
      const int order = warp_uniform(item.order);
      rows = block.down(warp_row);
      TileRange tiles = sits_out(block, group) ? TileRange{} : key_tiles(params, block.down(64 * group), 64);
      const int unseen = key_tiles(params, block, BLOCK_M).count - tiles.count;  // loaded for other warpgroups

      if (unseen > 0) turns.skip();
      if (in_flight && (unseen > 0 || tiles.count == 0)) {
        drain();
        in_flight = false;
      }
      if (order == STOP) return !TRUSTS_WORKSPACE || block.head == 0;
      ROLLED for (int i = 0; i < unseen; i++) {
        if (i > 0) turns.skip();
        k.skip(), v.skip();
      }
      if (tiles.count == 0) {
        if (unseen > 0) q.skip();
        if (!sits_out(block, group)) store_rows_without_keys(params, unfinished_rows());
        unfinished.release();
        continue;
      }

      features.begin_block(params, rows);
      step<FIRST>(tiles.count - 1, in_flight);
      if (MAY_FAIL && order == COMPUTE_EXACTLY) tiles.steady = 0;
      walk_tiles(params, *this, tiles.count - 2, tiles);
      in_flight = true;
    }
  }
};

// ---- Entry points ----

// Persistent: one CTA for each SM. Warpgroup 0 produces, the others consume.
KERNEL(THREADS, 1) void flasht_forward_bf16_d128_causal(ARGUMENT(Params) params) {
  const int warp = warp_uniform(thread_index() / 32);
  if (thread_index() == 32) {
    prefetch_tensor_map(params.q_map);
    prefetch_tensor_map(params.k_map);
    prefetch_tensor_map(params.v_map);
    prefetch_tensor_map(params.out_map);
  }
  init_shared_memory();
  await_previous_kernel();
  let_next_kernel_start();

  if (warp < 4) {
    shrink_registers<24>();
    // Branches that never meet again let ptxas use uniform registers, and keep nothing for later.
    if (warp == 0) return elect_one() ? schedule_blocks(params) : void();
    if (warp == 1 && elect_one()) return load_keys_and_values(params);
  } else {
    grow_registers<240>();
    Consumer(params, warp - 4).run();
    tma_await_buffers();
  }
}
