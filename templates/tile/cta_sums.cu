// ---- Sums over a CTA's threads. They use the first words of shared memory ----

DEVICE u32 word_of(u32 thread) { return shared_base() + 4 * thread; }

template <class Number> struct Prefix { Number before, total; };

DEVICE u32 as_word(float number) { return float_to_bits(number); }
DEVICE u32 as_word(u32 number) { return number; }
DEVICE void read_word(u32 word, float &number) { number = bits_to_float(word); }
DEVICE void read_word(u32 word, u32 &number) { number = word; }

template <u32 THREADS, class Number> DEVICE Prefix<Number> cta_sums(Number own) {
  Prefix<Number> sums = {0, 0};
  Number other;
  UNROLL for (u32 lanes = 1; lanes < 32; lanes *= 2) {
    read_word(float_to_bits(shuffle_xor(bits_to_float(as_word(own)), lanes)), other);
    sums.before += lane_index() & lanes ? other : 0, own += other;
  }
  if (lane_index() == 0) shared_store_word(word_of(thread_index() / 32), as_word(own));
  cta_sync();
  UNROLL for (u32 warp = 0; warp < THREADS / 32; warp++) {
    read_word(shared_load_word(word_of(warp)), other);
    sums.before += warp < thread_index() / 32 ? other : 0, sums.total += other;
  }
  cta_sync();
  return sums;
}

// Where the threads' words ascend from 0.
template <u32 THREADS> DEVICE u32 last_thread_at_most(u32 value) {
  u32 thread = 0;
  UNROLL for (u32 half = THREADS / 2; half > 0; half /= 2)
    if (shared_load_word(word_of(thread + half)) <= value) thread += half;
  return thread;
}
