@if key.alibi then

DEVICE float slope_of(const Params &params, Block query) {
  return load_float(params.alibi_slopes, query.batch * params.alibi_batch_stride + query.head);
}
@end
@if key.bias then

constexpr int BIAS_BYTES = ${key.float_bias and 4 or 2};
DEVICE u64 row_of_scores(const Tensor &tensor, Block query) {
  return row_address(tensor, {query.batch, query.head, query.row}, 0);
}
DEVICE float load_bias(u64 row, u32 key) {
  return ${key.float_bias and "load_float(row, key)" or "from_half(global_load_half(row + 2ull * key))"};
}
@end
