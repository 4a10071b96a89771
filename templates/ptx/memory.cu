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
               : ${ptx.operands('"=r"(words.at[%d])', 4, 4, "")}
               : "r"(address) : "memory");
  return words;
}

DEVICE void shared_store(u32 address, Words words) {
  asm volatile("st.shared.v4.u32 [%4], {%0, %1, %2, %3};"
               ::${ptx.operands('"r"(words.at[%d])', 4, 4, "")}, "r"(address) : "memory");
}

@for _, transposed in ipairs({ false, true }) do
// Four 8 x 8 matrices; lane i gives the address of row i % 8 of matrix i / 8.
DEVICE Words load_${transposed and "transposed_" or ""}matrices(u32 address) {
  Words words;
  asm volatile("ldmatrix.sync.aligned.m8n8.x4${transposed and ".trans" or ""}.shared.b16 {%0, %1, %2, %3}, [%4];"
               : ${ptx.operands('"=r"(words.at[%d])', 4, 4, "")}
               : "r"(address) : "memory");
  return words;
}

@end
DEVICE void store_matrices(u32 address, Words words) {
  asm volatile("stmatrix.sync.aligned.m8n8.x4.shared.b16 [%4], {%0, %1, %2, %3};"
               ::${ptx.operands('"r"(words.at[%d])', 4, 4, "")}, "r"(address) : "memory");
}

// Not ld.global.nc, which ptxas is free to lift over the wait for the previous kernel.
DEVICE Words global_load(u64 address) {
  Words words;
  asm volatile("ld.global.v4.u32 {%0, %1, %2, %3}, [%4];"
               : ${ptx.operands('"=r"(words.at[%d])', 4, 4, "")} : "l"(address));
  return words;
}

DEVICE u32 global_load_word(u64 address) {
  u32 word;
  asm volatile("ld.global.u32 %0, [%1];" : "=r"(word) : "l"(address) : "memory");
  return word;
}

@for _, narrow in ipairs({ { "half", 16 }, { "byte", 8 } }) do
DEVICE u32 global_load_${narrow[1]}(u64 address) {
  u32 word;
  asm volatile("ld.global.u${narrow[2]} %0, [%1];" : "=r"(word) : "l"(address) : "memory");
  return word;
}

@end
DEVICE void global_store_word(u64 address, u32 word) {
  asm volatile("st.global.u32 [%0], %1;" ::"l"(address), "r"(word) : "memory");
}

// Predicated, because a branch around each store would keep them from overlapping.
DEVICE void global_store_if(bool wanted, u64 address, Words words) {
  asm volatile("{ .reg .pred p; setp.ne.u32 p, %5, 0; @p st.global.v4.u32 [%4], {%0, %1, %2, %3}; }"
               ::${ptx.operands('"r"(words.at[%d])', 4, 4, "")},
                 "l"(address), "r"((u32)wanted) : "memory");
}

DEVICE void global_store_eight_if(bool wanted, u64 address, u64 bytes) {
  asm volatile("{ .reg .pred p; setp.ne.u32 p, %2, 0; @p st.global.u64 [%0], %1; }"
               ::"l"(address), "l"(bytes), "r"((u32)wanted) : "memory");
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

DEVICE void prefetch_to_l2(u64 address) { asm volatile("prefetch.global.L2 [%0];" ::"l"(address) : "memory"); }

// Past this SM's cache, for a word that others may change meanwhile.
DEVICE u32 global_load_latest(u64 address) {
  u32 word;
  asm volatile("ld.relaxed.gpu.global.u32 %0, [%1];" : "=r"(word) : "l"(address) : "memory");
  return word;
}

DEVICE void global_add_wide(u64 address, u64 amount) {
  asm volatile("red.global.add.u64 [%0], %1;" ::"l"(address), "l"(amount) : "memory");
}

DEVICE void global_add_float(u64 address, float amount) {
  asm volatile("red.global.add.f32 [%0], %1;" ::"l"(address), "f"(amount) : "memory");
}

DEVICE void global_add_four(u64 address, const float *amounts) {
  asm volatile("red.global.add.v4.f32 [%4], {%0, %1, %2, %3};"
               ::${ptx.operands('"f"(amounts[%d])', 4, 4, "")}, "l"(address) : "memory");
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
