// ---- Center: a vector that all keys share would use up e4m3's four bits, so it is taken out first. That lowers all
// of a row's scores alike, whichever vector it is, so a sample of the keys can choose it ----

DEVICE u64 center_of(const Params &params, int batch, int kv_head) {
  return params.key_centers + u64(batch * params.kv_heads + kv_head) * 2 * HEAD_DIM;
}

// A thread takes one column. Its center is the middle of the means of eight stretches of the sequence, if all but one
// agree in sign. So neither an outlier nor some padding can move it.
KERNEL(${layout.helper_threads}, 1) void flasht_center_keys(ARGUMENT(Params) params) {
  await_predecessor(params);
  constexpr int STRETCHES = 8, SAMPLES = 8;
  const int batch = cta_index() / params.kv_heads, head = cta_index() % params.kv_heads;
  const Run keys = key_place(params, sequence_at(params, batch), head, 0);
  float means[STRETCHES] = {};
  if (thread_index() < HEAD_DIM && keys.left > 0)
    UNROLL for (int i = 0; i < STRETCHES * SAMPLES; i++) {
      const u64 row = row_address(params.unquantized_k, keys, u64(2 * i + 1) * keys.left / (2 * STRETCHES * SAMPLES));
      means[i / SAMPLES] += from_half(global_load_half(row + 2 * thread_index())) / SAMPLES;
    }
  UNROLL for (int i = 0; i < STRETCHES; i++) {
    if (!(fabsf(means[i]) < infinity())) means[i] = 0.f;
    UNROLL for (int j = i; j > 0; j--) {
      const float lower = fminf(means[j - 1], means[j]);
      means[j] = fmaxf(means[j - 1], means[j]), means[j - 1] = lower;
    }
  }
  const float center = means[1] > 0 || means[6] < 0 ? means[2] / 4 + means[3] / 4 + means[4] / 4 + means[5] / 4 : 0.f;
  const u32 pair = pack_pair<FORMAT>(center, shuffle_xor(center, 1));
  if (thread_index() < HEAD_DIM && thread_index() % 2 == 0)
    global_store_word(center_of(params, batch, head) + 2 * thread_index(), pair);
}
