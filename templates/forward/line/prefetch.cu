// ---- Prefetch: memory would stand idle while one CTA plans, so the others bring keys into L2 ----
//
// They take runs of keys that are spread evenly over the batch, so that all of the plan's tracks gain alike.

template <int COLUMNS> DEVICE void prefetch_row(const Tensor &cache, Place place) {
  UNROLL for (int at = 0; at < COLUMNS * ${layout.has_e4m3 and 1 or 2}; at += 128) prefetch_to_l2(row_address(cache, place, 0) + at);
}

DEVICE void prefetch_keys(const Params &params) {
  constexpr u32 RUN = 16, BYTES_FOR_A_CTA = 208 << 10;
  const auto first_seen = [&](Block sequence) { return key_start(params, sequence_of(params, sequence), 0); };
  const Block own = measured_sequence(params, min(thread_index(), params.batch - 1u));
  const bool is_read = thread_index() < params.batch && row_exists(params, own, 0);
  const Prefix<u32> runs = cta_sums<CHECKERS>(is_read ? max(own.kv_length - first_seen(own), 0) / RUN : 0);
  shared_store_word(word_of(thread_index()), runs.before);
  cta_sync();

  const u32 per_run = RUN * params.kv_heads, ctas = cta_count() - 1;
  const u32 chosen = min(ctas * (BYTES_FOR_A_CTA / ${layout.key_bytes}) / per_run, runs.total / 2);
  ROLLED for (u32 i = (cta_index() - 1) * CHECKERS + thread_index(); i < chosen * per_run; i += ctas * CHECKERS) {
    const u32 run = i / per_run * (runs.total * fast_reciprocal(chosen)), owner = last_thread_at_most<CHECKERS>(run);
    const Block sequence = measured_sequence(params, min(owner, params.batch - 1u));
    const int key = first_seen(sequence) + (run - shared_load_word(word_of(owner))) * RUN + i / params.kv_heads % RUN;
    const Place place = cache_place(params, key_place(params, sequence, i % params.kv_heads, key), 0);
    if (place.batch < 0) continue;
    prefetch_row<HEAD_DIM>(params.k, place);
@if not key.latent then
    prefetch_row<VALUE_DIM>(params.v, place);
@end
  }
}
