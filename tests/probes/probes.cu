// Small kernels that use each PTX primitive and write what they saw to the workspace, and some with planted faults.

struct Log {
  const Params &params;
  u32 count = 0;

  DEVICE void word(u32 value) { global_store_word(params.workspace + 4 * (count++ * 256 + thread_index()), value); }
  // NaNs may differ in their payload.
  DEVICE void number(float value) { word(value == value ? float_to_bits(value) : 0x7fffffff); }
  DEVICE void words(Words values) { UNROLL for (int i = 0; i < 4; i++) word(values.at[i]); }
};

DEVICE u32 scramble(u32 x) {
  x = (x ^ x >> 15) * 0x2c1b3c6d + 1;
  x = (x ^ x >> 12) * 0x297a2d39;
  return x ^ x >> 15;
}

// Edge cases in the first threads, and then values of every size that the 16-bit formats tell apart.
DEVICE float sample(u32 round) {
  constexpr u32 SPECIAL[] = {0, 0x80000000, 0x7f800000, 0xff800000, 0x7fc00000, 1, 0x00800000, 0x7f7fffff,
                             0x477fe000, 0x477ff000, 0x33000000, 0x33800000, 0x3f808000, 0x3f818000, 0x3f801000, 0xc2fe0000};
  const u32 bits = scramble(thread_index() + 128 * round);
  if (thread_index() < 16) return bits_to_float(SPECIAL[(thread_index() + round) % 16]);
  return bits_to_float((bits & 0x807fffff) | (100 + bits / 4096 % 46) << 23);
}

KERNEL(256, 1) void probe_threads(ARGUMENT(Params) params) {
  let_next_kernel_start();
  await_previous_kernel();
  Log log = {params};
  const u32 thread = thread_index(), slot = shared_base() + 4 * (thread % 128);
  log.word(lane_index() + 100 * cta_index() + 1000 * cta_count());
  log.word(warp_uniform(scramble(thread)));
  UNROLL for (int lanes = 1; lanes < 32; lanes *= 2) log.number(shuffle_xor(thread, lanes));
  log.word(warp_any(thread == 77));
  log.word(elect_one());
  log.word(warp_ballot(thread % 50 > 39)), log.word(lowest_bit(thread << thread % 32)),
  log.word(from_lane(scramble(thread), thread / 32 * 3));
  if (thread < 128) {
    shared_store_word(slot, scramble(thread));
    barrier_arrive(3, 256);
  } else {
    barrier_sync(3, 256);
    log.word(shared_load_word(slot));
  }
  const u64 counter = params.workspace + 4 * 256 * 20;
  if (thread == 0) global_store_wide(counter, 0);
  cta_sync();
  global_fetch_add_wide(counter, thread);
  cta_sync();
  if (thread == 0) log.word(global_fetch_add_wide(counter, 5));
  log.word(cta_any(thread == 200) + 2 * cta_any(false));
  const u64 before = read_clock();
  if (thread == 0) global_store_word(counter + 8, 0xffffff00), global_store_word(counter + 12, 0);
  cta_sync();
  global_add_wide(counter + 8, thread);
  log.word(read_clock() - before < 0x40000000);
  global_store_if(thread % 3 == 0, counter + 1024 + 16 * thread, {{thread, 1, 2, 3}});
  global_store_eight_if(thread % 3 == 1, counter + 1024 + 16 * thread, global_load_eight(counter) << thread % 40);
}

// The warps add in the reverse of their order, and rounding would show any other.
KERNEL(128, 1) void probe_ordered_adds(ARGUMENT(Params) params) {
  const u32 warp = thread_index() / 32;
  const u64 sums = params.workspace + 20 * 32 + 16 * lane_index(), sum = params.workspace + 4 * 96 + 4 * lane_index();
  const u64 count = params.workspace;
  if (warp == 0) global_store_word(count, 0), global_store_word(sum, 0), global_store_if(true, sums, {});
  cta_sync();
  if (lane_index() == 0) global_await_count(count, 3 - warp, count + 4, global_load_latest(count + 4));
  warp_sync();
  float amounts[4];
  UNROLL for (int i = 0; i < 4; i++) amounts[i] = int(scramble(4 * thread_index() + i)) * 0.37f;
  global_add_four(sums, amounts), global_add_float(sum, amounts[1]);
  warp_sync();
  if (lane_index() == 0) global_count_up(count);
}

// The wait is for a count that never comes, and ends when another warp changes its guard.
KERNEL(128, 1) void probe_draws(ARGUMENT(Params) params) {
  const u64 counter = params.workspace + 4 * 256 * 20, guard = counter + 8;
  Log log = {params};
  if (thread_index() == 0) global_store_wide(counter, 0x12345678ffffffffull), global_store_wide(guard, 7);
  cta_sync();
  if (thread_index() == 32) global_store_word(guard, 8);
  if (thread_index() != 100) return;
  global_await_count(guard + 4, 1, guard, 7);
  log.word(global_load_latest(guard));
  run_beside_previous_kernel();
  log.word(global_poll_count(guard, 8) + 2 * global_poll_count(guard, 9));
  UNROLL for (int i = 0; i < 3; i++) log.word(global_fetch_add_wide(counter, 0x500000001ull) >> 32);
}

KERNEL(512, 1) void probe_registers(ARGUMENT(Params) params) {
  if (thread_index() < 256) {
    grow_registers<216>();
    Log{params}.word(thread_index());
  } else {
    shrink_registers<40>();
  }
}

KERNEL(128, 1) void probe_conversions(ARGUMENT(Params) params) {
  Log log = {params};
  ROLLED for (u32 round = 0; round < 16; round++) {
    const float a = sample(round), b = sample(round + 21);
    log.word(pack_pair<FP16>(a, b)), log.word(pack_pair<BF16>(a, b));
    for (int upper = 0; upper < 2; upper++)
      log.number(unpack_pair<FP16>(pack_pair<FP16>(a, b), upper)),
          log.number(unpack_pair<BF16>(pack_pair<BF16>(a, b), upper));
    log.word(fma_fp16_pairs(pack_pair<FP16>(a, b), pack_pair<FP16>(b, 3.f), pack_pair<FP16>(a, a)));
    log.word(pack_e4m3(a, b, a * 0x1p-8f, b * 0x1p-16f)), log.word(pick_bytes(0x03020100, 0x07060504, scramble(round) & 0x7777));
    for (int upper = 0; upper < 2; upper++)
      log.number(unpack_pair<FP16>(e4m3_to_fp16_pair((thread_index() + 128 * round) * 0x301), upper));
    log.number(max_keeping_nan(a, b)), log.number(min_keeping_nan(a, b));
  }
}

KERNEL(128, 1) void probe_approximations(ARGUMENT(Params) params) {
  Log log = {params};
  ROLLED for (u32 round = 0; round < 16; round++) {
    const float x = sample(round);
    log.number(fast_exp2(x)), log.number(fast_reciprocal(x));
    log.number(fast_log2(x) + 512.f);  // its error is absolute
  }
}

KERNEL(128, 1) void probe_tanh(ARGUMENT(Params) params) {
  Log log = {params};
  ROLLED for (u32 round = 0; round < 16; round++) log.number(fast_tanh(sample(round)));
  ROLLED for (int step = 0; step < 256; step++) log.number(fast_tanh((step * 128 + thread_index()) * 0.000271f));
}

KERNEL(128, 1) void probe_matrices(ARGUMENT(Params) params) {
  Log log = {params};
  const u32 thread = thread_index(), warp_area = shared_base() + thread / 32 * 512;
  shared_store(shared_base() + 16 * thread, {{scramble(thread), thread, ~thread, scramble(~thread)}});
  warp_sync();
  const Words loaded = load_matrices(warp_area + (thread * 5 + 3) % 32 * 16);
  log.words(loaded);
  log.words(load_transposed_matrices(warp_area + (thread * 7 + 1) % 32 * 16));
  warp_sync();
  store_matrices(warp_area + (thread * 11 + 7) % 32 * 16, loaded);
  warp_sync();
  log.words(shared_load(shared_base() + 16 * thread));
}

// q is 40 rows of 72 columns, in boxes of 16 x 64: most of these overhang it.
KERNEL(128, 1) void probe_copies(ARGUMENT(Params) params) {
  Log log = {params};
  const u32 full = shared_base(), free = full + 8;
  if (thread_index() == 0) {
    mbarrier_init(full, 1), mbarrier_init(free, 128);
    prefetch_tensor_map(params.q_map);
    tma_prefetch(params.q_map, 0, 0, 0, 0);
    fence_async_proxy();
  }
  cta_sync();
  ROLLED for (int round = 0; round < 6; round++) {
    const int column = round % 2 * 64, row = round / 2 * 16;
    const u32 tile = shared_base() + 1024 + round / 2 * 384;  // small pages land within the swizzle's period
    if (thread_index() == 0) {
      mbarrier_wait(free, ~round & 1);
      mbarrier_arrive_expecting(full, 2048 + 384);
      if (round < 3) tma_load(tile, full, params.q_map, column, row - 3, round % 3, 1);
      else tma_load_once(tile, full, params.q_map, column, row - 3, round % 3, 1);
      bulk_load(tile + 2048, full, params.q.address + 48 * round, 384);
    }
    mbarrier_wait(full, round & 1);
    log.words(shared_load(tile + 16 * thread_index())), log.word(shared_load_word(tile + 2048 + thread_index() % 96 * 4));
    if (thread_index() == 0) {
      tma_store(params.out_map, tile, column, row, 1, round % 2);
      tma_await_buffers();
    }
    mbarrier_arrive_if(true, free);
  }
  tma_await_stores();
}

KERNEL(128, 1) void probe_bulk_stores(ARGUMENT(Params) params) {
  Log log = {params};
  const u32 thread = thread_index();
  shared_store_word(shared_base() + 4 * thread, float_to_bits(1.5f + thread));
  fence_async_proxy();
  cta_sync();
  if (thread == 0) {
    bulk_store(params.out.address + 16, shared_base(), 384), tma_await_stores();
    bulk_add(params.out.address + 16, shared_base() + 128, 256), tma_await_stores();
  }
  cta_sync();
  log.word(global_load_word(params.out.address + 16 + thread % 96 * 4));
}

KERNEL(128, 1) void probe_plain_copies(ARGUMENT(Params) params) {
  Log log = {params};
  const u32 thread = thread_index();
  log.word(global_load_word(params.q.address + 12 * thread));
  log.word(global_load_half(params.q.address + 6 * thread)), log.word(global_load_byte(params.q.address + 3 * thread));
  log.words(global_load(params.q.address + 48 * thread));
  shared_store(shared_base() + 16 * thread, {{1, 2, 3, 4}});
  copy_async(shared_base() + 16 * thread, thread % 3 ? params.q.address + 32 * thread : 0, thread % 3);
  prefetch_to_l2(params.q.address + 64 * thread);
  if (thread == 0) mbarrier_init(shared_base() + 4096, 128);
  await_copies();
  cta_sync();
  log.words(shared_load(shared_base() + 16 * (127 - thread)));
  copy_async(shared_base() + 2048 + 16 * thread, params.q.address + 16 * thread, true);
  mbarrier_await_copies(shared_base() + 4096), mbarrier_arrive_if(true, shared_base() + 4096);
  mbarrier_wait(shared_base() + 4096, 0), fence_async_proxy_if(thread < 64);
  log.words(shared_load(shared_base() + 2048 + 16 * (127 - thread)));
}

DEVICE u64 descriptor(u32 offset, u32 gap) { return 0x4000004000000000 | (shared_base() + offset) / 16 | gap / 16 << 16; }

// Small integers, so that sums are exact in any order.
template <Format FORMAT> DEVICE u32 integer_pair(u32 seed) {
  return pack_pair<FORMAT>(int(scramble(seed) % 15) - 7, int(scramble(~seed) % 15) - 7);
}

template <Format FORMAT> DEVICE void fill_shared() {
  ROLLED for (u32 at = 4 * thread_index(); at < 32768; at += 512) shared_store_word(shared_base() + at, integer_pair<FORMAT>(at));
  fence_async_proxy();
  cta_sync();
}

@for _, format in ipairs({ "fp16", "bf16" }) do
KERNEL(128, 1) void probe_wgmma_${format}(ARGUMENT(Params) params) {
  Log log = {params};
  fill_shared<${format:upper()}>();
  u32 a[4];
  UNROLL for (int i = 0; i < 4; i++) a[i] = integer_pair<${format:upper()}>(4 * thread_index() + i + 1);
@  for _, shape in ipairs({ { 80, "shared", "K_MAJOR" }, { 24, "registers", "K_MAJOR" }, { 136, "registers", "N_MAJOR" },
@                           { 8, "registers", "N_MAJOR" }, { 40, "shared", "N_MAJOR" }, { 64, "transposed", "N_MAJOR" } }) do
@    local function call(fresh)
@      return ptx:wgmma({ format = format, columns = shape[1], a = shape[2], b = shape[3], fresh = fresh })
@    end
@    local a = ({ shared = "descriptor(16384 + 96, 0)", registers = "(const u32 *)a",
@                 transposed = "MMajor{descriptor(16384 + 2048, 0)}" })[shape[2]]
@    local second_b = shape[3] == "K_MAJOR" and "descriptor(2048 + 32, 0)" or "descriptor(2048, 5120)"
  {
    float d[${shape[1] // 2}];
    wgmma_fence();
    ${call(true)}(d, ${a}, descriptor(0, 4096));
    ${call()}(d, ${a}, ${second_b}, true);
    wgmma_commit();
    wgmma_commit();
    wgmma_wait<1>();
    pin(d);
    UNROLL for (float value : d) log.number(value + 0.f);
    wgmma_fence();
    ${call()}(d, ${a}, ${second_b}, params.batch < 0);
    wgmma_commit();
    wgmma_wait<0>();
    pin(d), pin(a);
    UNROLL for (float value : d) log.number(value + 0.f);
  }
@  end
}

@end
DEVICE u32 small_integers(u32 seed) {
  const auto pick = [&](u32 i) { return float(int(scramble(4 * seed + i) % 15) - 7); };
  return pack_e4m3(pick(0), pick(1), pick(2), pick(3));
}

// Sums that are exact, and then ones that start so high that the terms are cut short.
KERNEL(128, 1) void probe_wgmma_e4m3(ARGUMENT(Params) params) {
  Log log = {params};
  ROLLED for (u32 at = 4 * thread_index(); at < 32768; at += 512) shared_store_word(shared_base() + at, small_integers(at));
  fence_async_proxy();
  cta_sync();
  u32 a[4];
  UNROLL for (int i = 0; i < 4; i++) a[i] = small_integers(4 * thread_index() + i + 1);
  ROLLED for (int exponent = 10; exponent < 19; exponent++) {
    float d[12];
    UNROLL for (int i = 0; i < 12; i++) d[i] = (i % 2 ? -1.5f : 1.25f) * (1 << exponent) + thread_index() % 8;
    pin(d);
    wgmma_fence();
@for _, from in ipairs({ "registers", "shared" }) do
    ${ptx:wgmma({ format = "e4m3", columns = 24, a = from, b = "K_MAJOR" })}(
        d, ${from == "shared" and "descriptor(16384 + 96, 0)" or "(const u32 *)a"}, descriptor(2048 + 32, 0), true);
@end
    wgmma_commit();
    wgmma_wait<0>();
    pin(d), pin(a);
    UNROLL for (float value : d) log.number(value);
  }
}

template <Format FORMAT> DEVICE void probe_mma_in(Log &log) {
  u32 words[6];
  UNROLL for (int i = 0; i < 6; i++) words[i] = integer_pair<FORMAT>(8 * thread_index() + i);
  float d[4] = {1, 2, 3, float(thread_index())};
  mma<FORMAT>(d, words, words[4], words[5]);
  UNROLL for (float value : d) log.number(value + 0.f);
  mma_shallow<FORMAT>(d, words + 1, words[5]);
  UNROLL for (float value : d) log.number(value + 0.f);
}

KERNEL(128, 1) void probe_mma(ARGUMENT(Params) params) {
  Log log = {params};
  probe_mma_in<FP16>(log), probe_mma_in<BF16>(log);
  // Integers of 11 bits, with fractions that TF32 must cut off.
  float values[6], d[4] = {};
  UNROLL for (int i = 0; i < 6; i++) values[i] = (1024 + scramble(8 * thread_index() + i) % 300 + 0.875f) * (i % 2 ? -1 : 1);
  mma_tf32(d, values, values[4], values[5]);
  UNROLL for (float value : d) log.number(value + 0.f);
}

struct PerRow { float at[2]; };
${include("softmax/tensorized.cu")}

// Logs how far each operand assignment is from the plain computation: zeros, if it is right.
KERNEL(128, 1) void probe_assignments(ARGUMENT(Params) params) {
  Log log = {params};
  float x[4], scaled[4], shifted[4];
  UNROLL for (int i = 0; i < 4; i++) x[i] = scaled[i] = shifted[i] = int(scramble(4 * thread_index() + i) % 2001) - 1000;
  const float addends[2] = {float(lane_index() / 4), -7.f - lane_index() / 4};
  tensor_multiply_add(scaled, 0.375f, 0.f, 0.f);
  tensor_multiply_add(shifted, 3.f, addends[0], addends[1]);
  UNROLL for (int i = 0; i < 4; i++) log.number(fabsf(scaled[i] - 0.375f * x[i])), log.number(fabsf(shifted[i] - fmaf(x[i], 3.f, addends[i / 2])));
  TensorSum sum = {};
  sum.add(x), sum.scale({{2.f, 4.f}}), sum.add(x);
  UNROLL for (int half = 0; half < 2; half++) {
    float plain = x[2 * half] + x[2 * half + 1];
    plain += shuffle_xor(plain, 1), plain += shuffle_xor(plain, 2);
    log.number(fabsf(sum.total(half) - (half ? 5 : 3) * plain));
  }
}

// ---- Planted faults, for the emulator alone ----

KERNEL(128, 1) void fault_deadlock(ARGUMENT(Params) params) {
  if (thread_index() == 0) mbarrier_init(shared_base() + 8, 2);
  cta_sync();
  if (thread_index() < 32) barrier_sync(5, 64);
  else mbarrier_wait(shared_base() + 8, 0);
}

KERNEL(128, 1) void fault_global_bounds(ARGUMENT(Params) params) {
  if (thread_index() == 37) global_store_word(params.workspace - 4, 0);
}

KERNEL(128, 1) void fault_shared_bounds(ARGUMENT(Params) params) {
  if (thread_index() == 99) shared_store_word(shared_base() + 32768, 0);
}

KERNEL(128, 1) void fault_store_before_map(ARGUMENT(Params) params) {
  if (thread_index() == 0) tma_store(params.out_map, shared_base(), 0, -8, 0, 0), tma_await_buffers();
}

KERNEL(128, 1) void fault_divergence(ARGUMENT(Params) params) {
  if (lane_index() < 16) warp_any(true);
  else warp_sync();
}

KERNEL(128, 1) void fault_copy_not_awaited(ARGUMENT(Params) params) {
  if (thread_index() != 0) return;
  mbarrier_init(shared_base(), 1);
  tma_load(shared_base() + 1024, shared_base(), params.q_map, 0, 0, 0, 0);
  tma_load(shared_base() + 1024, shared_base(), params.q_map, 0, 0, 0, 0);
}

KERNEL(128, 1) void fault_no_proxy_fence(ARGUMENT(Params) params) {
  shared_store(shared_base() + 16 * thread_index(), {});
  cta_sync();
  if (thread_index() == 0) tma_store(params.out_map, shared_base(), 0, 0, 0, 0), tma_await_buffers();
}

// Logs three numbers, of which only the last has had its wait.
KERNEL(128, 1) void fault_early_reads(ARGUMENT(Params) params) {
  Log log = {params};
  log.number(bits_to_float(shared_load_word(shared_base())));
  cta_sync();
  fill_shared<BF16>();
  float d[4];
  const u32 a[4] = {};
  wgmma_fence();
  ${ptx:wgmma({ format = "bf16", columns = 8, a = "registers", b = "N_MAJOR", fresh = true })}(d, a, descriptor(0, 0));
  wgmma_commit();
  wgmma_wait<1>();
  pin(d), log.number(d[0]);
  wgmma_wait<0>();
  pin(d), log.number(d[0] + 0.f);
}
