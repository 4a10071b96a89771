@local frozen = schedule.max == "frozen"
@local probe = frozen and key.dtype == "bf16"
// ---- Epilogue: normalizes a warp's 16 rows and writes them out ----

constexpr u32 STAGING_BYTES = 16 * 128;  // per warp

DEVICE u64 output_address(const Params &params, Block rows, int row) {
  const Tensor &out = params.out;
  return out.address + rows.batch * out.batch_stride + rows.head * out.head_stride + (rows.row + row) * out.row_stride;
}

DEVICE void store_lse(const Params &params, Block rows, int half, float lse) {
  const int row = rows.row + lane_row(half);
  const u64 index = u64(rows.batch * params.heads + rows.head) * params.q_length + row;
  if (params.lse && lane_column() == 0 && row < params.q_length) global_store_word(params.lse + 4 * index, float_to_bits(lse));
}

DEVICE void store_rows_without_keys(const Params &params, Block rows) {
  constexpr int PIECES = VALUE_DIM / 8;
  ROLLED for (int i = lane_index(); i < 16 * PIECES; i += 32)
    global_store_if(rows.row + i / PIECES < params.q_length, output_address(params, rows, i / PIECES) + i % PIECES * 16, {});
  UNROLL for (int half = 0; half < 2; half++) store_lse(params, rows, half, -infinity());
}

// Goes through shared memory, 64 columns at a time, so that each row leaves in whole cache lines.
@if frozen then
// Returns whether this lane's results can be trusted.
@end
DEVICE ${frozen and "bool" or "void"} store_rows(const Params &params, Block rows, const Softmax &softmax, const Output &output, u32 staging) {
  PerRow inverse;
@if frozen then
  bool held = true;
@end
  UNROLL for (int half = 0; half < 2; half++) {
    const float sum = softmax.row_sum(output, half);
    inverse.at[half] = sum == 0.f ? 0.f : fast_reciprocal(sum);
    store_lse(params, rows, half, softmax.log_sum_exp(params, sum, half));
@if frozen then
    held &= softmax.held(params, sum, half);
@end
  }

  const u32 lane = lane_index();
  const u64 address = output_address(params, rows, lane / 8) + lane % 8 * 16;
  const int rows_left = params.q_length - rows.row - lane / 8;
@if probe then
  float probe = 0.f;  // stays finite unless the output overflowed
@end
  UNROLL for (int column = 0; column < VALUE_DIM; column += 64) {
    UNROLL for (int piece = 0; piece < 8 && column + 8 * piece < VALUE_DIM; piece += 2) {
      Words pairs = {};
      UNROLL for (int j = 0; j < 4 && column + 8 * (piece + j / 2) < VALUE_DIM; j++) {
        const int i = column / 2 + 4 * piece + 2 * j;
        const float low = output.at[i] * inverse.at[half_of(i)], high = output.at[i + 1] * inverse.at[half_of(i)];
        pairs.at[j] = pack_pair<FORMAT>(low, high);
@if probe then
        probe = fmaf(low, high, probe);
@end
      }
      store_matrices(staging + swizzled(lane % 16, piece + lane / 16), pairs);
    }
    warp_sync();
    Words pieces[4];
    UNROLL for (int j = 0; j < 4; j++) pieces[j] = shared_load(staging + swizzled(4 * j + lane / 8, lane % 8));
    UNROLL for (int j = 0; j < 4; j++)
      global_store_if(4 * j < rows_left && column + lane % 8 * 8 < VALUE_DIM, address + 4 * j * params.out.row_stride + 2 * column, pieces[j]);
    warp_sync();
  }
@if frozen then
  return held${probe and " && fabsf(probe) < infinity()" or ""};
@end
}
