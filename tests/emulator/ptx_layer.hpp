// Takes the place of a generated kernel's PTX layer. The kernel has already declared u32, Words, Format and the like.
#include "primitives.h"

#define DEVICE inline
#define KERNEL(threads, ctas) extern "C" __attribute__((visibility("default")))
#define ARGUMENT(Type) const Type &
#define UNROLL
#define ROLLED

// What CUDA provides without a header.
template <class T>
inline T min(T a, T b) {
  return a < b ? a : b;
}
template <class T>
inline T max(T a, T b) {
  return a > b ? a : b;
}
inline float fmaf(float a, float b, float c) { return __builtin_fmaf(a, b, c); }
inline float truncf(float a) { return __builtin_truncf(a); }
inline float fabsf(float a) { return __builtin_fabsf(a); }
inline float powf(float a, float b) { return __builtin_powf(a, b); }
#define FROM_LIBM(name) \
  inline float name(float a) { return __builtin_##name(a); }
FROM_LIBM(floorf)
FROM_LIBM(ceilf)
FROM_LIBM(rintf)
FROM_LIBM(expf)
FROM_LIBM(exp2f)
FROM_LIBM(logf)
FROM_LIBM(log2f)
FROM_LIBM(log1pf)
FROM_LIBM(sqrtf)
FROM_LIBM(sinf)
FROM_LIBM(cosf)
inline float fminf(float a, float b) { return a < b || b != b ? a : b; }
inline float fmaxf(float a, float b) { return a > b || b != b ? a : b; }

// templates/ptx/numbers.cu

inline float bits_to_float(u32 bits) { return __builtin_bit_cast(float, bits); }
inline u32 float_to_bits(float value) { return __builtin_bit_cast(u32, value); }
inline float flush_subnormal(float x) { return fabsf(x) < 0x1p-126f ? x * 0.f : x; }
inline float fast_exp2(float x) { return flush_subnormal(__builtin_exp2f(x)); }
inline float fast_log2(float x) { return __builtin_log2f(flush_subnormal(x)); }
inline float fast_reciprocal(float x) { return flush_subnormal(1 / flush_subnormal(x)); }
inline float fast_tanh(float x) { return __builtin_tanhf(x); }
inline float max_keeping_nan(float a, float b) { return a > b || a != a ? a : b; }
inline float min_keeping_nan(float a, float b) { return a < b || a != a ? a : b; }

template <Format FORMAT>
inline u32 pack_pair(float low, float high) {
  return emu_from_float(FORMAT == BF16, low) | u32(emu_from_float(FORMAT == BF16, high)) << 16;
}

template <Format FORMAT>
inline float unpack_pair(u32 pair, bool upper) {
  return emu_to_float(FORMAT == BF16, upper ? pair >> 16 : pair);
}

inline u32 pack_e4m3(float a, float b, float c, float d) {
  return emu_e4m3_from_float(a) | emu_e4m3_from_float(b) << 8 | emu_e4m3_from_float(c) << 16 |
         u32(emu_e4m3_from_float(d)) << 24;
}

inline u32 e4m3_to_fp16_pair(u32 bytes) {
  return pack_pair<FP16>(emu_e4m3_to_float(bytes), emu_e4m3_to_float(bytes >> 8));
}

inline u32 pick_bytes(u32 low, u32 high, u32 selector) {
  u32 picked = 0;
  for (int i = 0; i < 4; i++) picked |= u32((low | u64(high) << 32) >> 8 * (selector >> 4 * i & 7) & 0xff) << 8 * i;
  return picked;
}

inline u32 fma_fp16_pairs(u32 a, u32 b, u32 c) {
  u32 result = 0;
  for (int at = 0; at < 32; at += 16) {
    const double product = double(emu_to_float(false, a >> at)) * emu_to_float(false, b >> at);
    result |= u32(emu_from_float(false, product + emu_to_float(false, c >> at))) << at;
  }
  return result;
}

template <class Registers>
inline void pin(Registers &) {}

// templates/ptx/threads.cu

inline u32 thread_index() { return emu_thread_index(); }
inline u32 lane_index() { return emu_thread_index() % 32; }
inline u32 cta_index() { return emu_cta_index(); }
inline u32 cta_count() { return emu_cta_count(); }
inline int warp_uniform(int value) { return emu_exchange("shfl.idx", value)[0]; }
inline float shuffle_xor(float value, int lanes) {
  return bits_to_float(emu_exchange("shfl.bfly", float_to_bits(value))[lane_index() ^ lanes]);
}
inline bool warp_any(bool vote) {
  const u32 *votes = emu_exchange("vote.any", vote);
  for (int lane = 0; lane < 32; lane++) vote |= votes[lane];
  return vote;
}
inline u32 warp_ballot(bool vote) {
  const u32 *votes = emu_exchange("vote.ballot", vote);
  u32 bits = 0;
  for (int lane = 0; lane < 32; lane++) bits |= votes[lane] << lane;
  return bits;
}
inline u32 lowest_bit(u32 bits) { return bits ? __builtin_ctz(bits) : 32; }
inline u32 from_lane(u32 value, u32 lane) { return emu_exchange("shfl.idx", value)[lane % 32]; }
inline void warp_sync() { emu_exchange("bar.warp.sync", 0); }
inline bool elect_one() {
  emu_exchange("elect.sync", 0);
  return lane_index() == 0;
}
inline void cta_sync() { emu_barrier(0, 0, true); }
inline bool cta_any(bool vote) { return emu_cta_any(vote); }
inline u64 read_clock() { return emu_clock(); }
inline void barrier_sync(u32 id, u32 threads) { emu_barrier(id, threads, true); }
inline void barrier_arrive(u32 id, u32 threads) { emu_barrier(id, threads, false); }
template <int COUNT>
inline void grow_registers() {
  emu_set_registers(COUNT);
}
template <int COUNT>
inline void shrink_registers() {
  emu_set_registers(COUNT);
}
inline void let_next_kernel_start() { emu_let_next_kernel_start(); }
inline void await_previous_kernel() { emu_await_previous_kernel(); }
inline void run_beside_previous_kernel() { emu_run_beside_previous_kernel(); }

// templates/ptx/memory.cu

inline u32 shared_base() { return EMU_SHARED_BASE; }
inline u32 shared_load_word(u32 address) {
  u32 word;
  emu_shared_load(address, &word, sizeof word);
  return word;
}
inline Words shared_load(u32 address) {
  Words words;
  emu_shared_load(address, &words, sizeof words);
  return words;
}
inline void shared_store_word(u32 address, u32 word) { emu_shared_store(address, &word, sizeof word); }
inline void shared_store(u32 address, Words words) { emu_shared_store(address, &words, sizeof words); }
inline Words load_matrices(u32 address) {
  Words words;
  emu_load_matrices(address, false, words.at);
  return words;
}
inline Words load_transposed_matrices(u32 address) {
  Words words;
  emu_load_matrices(address, true, words.at);
  return words;
}
inline void store_matrices(u32 address, Words words) { emu_store_matrices(address, words.at); }
inline Words global_load(u64 address) { return *(Words *)emu_global(address, sizeof(Words)); }
inline u32 global_load_word(u64 address) { return *(u32 *)emu_global(address, sizeof(u32)); }
inline u32 global_load_half(u64 address) { return *(uint16_t *)emu_global(address, sizeof(uint16_t)); }
inline u32 global_load_byte(u64 address) { return *(uint8_t *)emu_global(address, sizeof(uint8_t)); }
inline void global_add_wide(u64 address, u64 amount) { *(u64 *)emu_global(address, sizeof amount) += amount; }
inline void global_store_word(u64 address, u32 word) { *(u32 *)emu_global(address, sizeof word) = word; }
inline void global_store_if(bool wanted, u64 address, Words words) {
  if (wanted) *(Words *)emu_global(address, sizeof words) = words;
}
inline void global_store_wide(u64 address, u64 value) { *(u64 *)emu_global(address, sizeof value) = value; }
inline void global_store_eight_if(bool wanted, u64 address, u64 bytes) {
  if (wanted) global_store_wide(address, bytes);
}
inline u64 global_load_eight(u64 address) { return *(u64 *)emu_global(address, sizeof(u64)); }
inline u64 global_fetch_add_wide(u64 address, u64 amount) { return emu_fetch_add_wide(address, amount); }
inline void prefetch_to_l2(u64 address) { emu_global(address, 1); }
inline u32 global_load_latest(u64 address) { return global_load_word(address); }
inline void global_add_float(u64 address, float amount) {
  float &sum = *(float *)emu_global(address, sizeof amount);
  sum = flush_subnormal(flush_subnormal(sum) + flush_subnormal(amount));
}
inline void global_add_four(u64 address, const float *amounts) {
  float *sums = (float *)emu_global(address, 16);
  for (int i = 0; i < 4; i++) sums[i] = flush_subnormal(flush_subnormal(sums[i]) + flush_subnormal(amounts[i]));
}
inline void global_count_up(u64 address) { ++*(u32 *)emu_global(address, sizeof(u32)); }
inline bool global_poll_count(u64 address, u32 least) {
  run_beside_previous_kernel();
  return global_load_word(address) >= least;
}
inline void global_await_count(u64 address, u32 least, u64 guard, u32 expected) {
  emu_await_count(address, least, guard, expected);
}

// templates/ptx/async.cu

inline void mbarrier_init(u32 barrier, u32 arrivals) { emu_mbarrier_init(barrier, arrivals); }
inline void mbarrier_arrive_if(bool wanted, u32 barrier) {
  if (wanted) emu_mbarrier_arrive(barrier, 0);
}
inline void mbarrier_arrive_expecting(u32 barrier, u32 bytes) { emu_mbarrier_arrive(barrier, bytes); }
inline void mbarrier_wait(u32 barrier, u32 parity) { emu_mbarrier_wait(barrier, parity); }
inline void fence_async_proxy() { emu_fence_async_proxy(); }
inline void fence_async_proxy_if(bool wanted) {
  if (wanted) fence_async_proxy();
}
inline void tma_load(u32 to, u32 barrier, const TensorMap &map, int column, int row, int head, int batch) {
  const int coordinates[] = {column, row, head, batch};
  emu_tma_load(to, barrier, &map, coordinates);
}
inline void tma_load_once(u32 to, u32 barrier, const TensorMap &map, int column, int row, int head, int batch) {
  tma_load(to, barrier, map, column, row, head, batch);
}
inline void bulk_load(u32 to, u32 barrier, u64 from, u32 bytes) { emu_bulk_load(to, barrier, from, bytes); }
inline void tma_store(const TensorMap &map, u32 from, int column, int row, int head, int batch) {
  const int coordinates[] = {column, row, head, batch};
  emu_tma_store(from, &map, coordinates);
}
inline void bulk_store(u64 to, u32 from, u32 bytes) { emu_bulk_store(to, from, bytes, false); }
inline void bulk_add(u64 to, u32 from, u32 bytes) { emu_bulk_store(to, from, bytes, true); }
inline void tma_await_buffers() { emu_tma_await_stores(false); }
inline void tma_await_stores() { emu_tma_await_stores(true); }
inline void tma_prefetch(const TensorMap &, int, int, int, int) {}
inline void prefetch_tensor_map(const TensorMap &) {}
inline void copy_async(u32 to, u64 from, bool exists) { emu_copy_async(to, from, exists); }
inline void mbarrier_await_copies(u32 barrier) { emu_mbarrier_await_copies(barrier); }
inline void await_copies() { emu_await_copies(); }

// templates/ptx/mma.cu

template <Format FORMAT>
inline void mma(float *d, const u32 *a, u32 b0, u32 b1) {
  const emu_mma_operands operands = {d, a, {b0, b1}, 16, FORMAT == BF16 ? EMU_MMA_BF16 : EMU_MMA_FP16};
  emu_mma(&operands);
}
template <Format FORMAT>
inline void mma_shallow(float *d, const u32 *a, u32 b) {
  const emu_mma_operands operands = {d, a, {b}, 8, FORMAT == BF16 ? EMU_MMA_BF16 : EMU_MMA_FP16};
  emu_mma(&operands);
}
inline void mma_tf32(float *d, const float *a, float b0, float b1) {
  const emu_mma_operands operands = {d, (const u32 *)a, {float_to_bits(b0), float_to_bits(b1)}, 8, EMU_MMA_TF32};
  emu_mma(&operands);
}

// templates/ptx/wgmma.cu

inline void wgmma_fence() { emu_wgmma_fence(); }
inline void wgmma_commit() { emu_wgmma_commit(); }
template <int STILL_RUNNING>
inline void wgmma_wait() {
  emu_wgmma_wait(STILL_RUNNING);
}
template <Format FORMAT, int N, Major B>
inline void wgmma(float *d, const u32 *a, u64 b, bool accumulate) {
  const emu_wgmma_operands operands = {d, a, 0, b, N, FORMAT == BF16, FORMAT == E4M3, B == N_MAJOR, accumulate, false};
  emu_wgmma(&operands);
}
template <Format FORMAT, int N, Major B>
inline void wgmma(float *d, u64 a, u64 b, bool accumulate) {
  const emu_wgmma_operands operands = {d,          nullptr, a, b, N, FORMAT == BF16, FORMAT == E4M3, B == N_MAJOR,
                                       accumulate, false};
  emu_wgmma(&operands);
}
template <Format FORMAT, int N, Major B>
inline void wgmma(float *d, MMajor a, u64 b, bool accumulate) {
  const emu_wgmma_operands operands = {
      d, nullptr, a.descriptor, b, N, FORMAT == BF16, FORMAT == E4M3, B == N_MAJOR, accumulate, true};
  emu_wgmma(&operands);
}
template <Format FORMAT, int N, Major B, class A>
inline void wgmma_fresh(float *d, A a, u64 b) {
  for (int i = 0; i < N / 2; i++) d[i] = __builtin_nanf("");  // until the wait
  wgmma<FORMAT, N, B>(d, a, b, false);
}

// templates/ptx/tcgen05.cu

inline void tensor_allocate(u32 slot) { emu_tensor_allocate(slot, 512), emu_tensor_relinquish(); }
inline void tensor_free() { emu_tensor_free(0, 512); }
inline void tensor_fence_before_sync() { emu_tensor_fence(false); }
inline void tensor_fence_after_sync() { emu_tensor_fence(true); }
inline void tensor_await_loads() { emu_tensor_await(false); }
inline void tensor_await_stores() { emu_tensor_await(true); }
inline void tensor_commit(u32 barrier) { emu_tensor_commit(barrier); }
template <Format FORMAT, class A>
inline void tensor_mma(u32 d, A a, u64 b, u32 instruction, bool accumulate) {
  const emu_tensor_operands operands = {d, a, b, instruction, FORMAT == E4M3, sizeof a == 4, accumulate};
  emu_tensor_mma(&operands);
}
#define TENSOR_MOVE(name, shape, function)                                \
  template <int COUNT>                                                    \
  inline void name(u32 address, const void *values) {                     \
    const emu_tensor_move move = {shape, address, COUNT, (void *)values}; \
    function(&move);                                                      \
  }
TENSOR_MOVE(tensor_load_rows, EMU_32X32B, emu_tensor_load)
TENSOR_MOVE(tensor_store_rows, EMU_32X32B, emu_tensor_store)
TENSOR_MOVE(tensor_load_fragment, EMU_16X256B, emu_tensor_load)
TENSOR_MOVE(tensor_store_fragment, EMU_16X256B, emu_tensor_store)
TENSOR_MOVE(tensor_store_operands, EMU_16X128B, emu_tensor_store)
inline Pair fma_pairs(Pair a, Pair b, Pair c) { return {fmaf(a.low, b.low, c.low), fmaf(a.high, b.high, c.high)}; }
