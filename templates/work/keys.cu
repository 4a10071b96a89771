// ---- Keys: where a sequence's keys lie in the tensors ----

@if key.has_own_lengths then
${include("work/spans.cu")}

@end
@if key.cache then
${include("features/cache/cache.cu")}
@elseif key.ragged then
DEVICE Run key_place(const Params &, Block block, int kv_head, int key) {
  return {{0, kv_head, block.kv_start + key}, block.kv_length - key};
}
@else
DEVICE Run key_place(const Params &params, Block block, int kv_head, int key) {
  return {{block.batch, kv_head, key}, params.kv_length - key};
}
@end

// A sequence's first block.
template <bool SOUND = false> DEVICE Block sequence_at(const Params &params, int batch) {
  Block block = {batch};
@if key.has_own_lengths then
  const Spans spans = spans_of<SOUND>(params, batch);
@end
@if key.ragged then
  block.q_start = spans.queries.start, block.q_length = spans.queries.length;
@end
@if key.cache then
  find_in_cache(params, spans, block);
@elseif key.ragged then
  block.kv_start = spans.keys.start, block.kv_length = spans.keys.length;
@end
  return block;
}
