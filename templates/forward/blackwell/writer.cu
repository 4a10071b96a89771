${include("forward/writer.cu")}

// Scales, rounds and writes a warp's rows. Returns a number that is finite unless they overflowed.
DEVICE float store_output(const Params &params, Block rows, const Output &output, float factor) {
  const Writer writer = {params, rows};
  float probe = 0.f;
  output.each_piece([&](int first, int columns, Output::Piece piece) {
    piece.scale(PerRow::all(factor));
    if (first % 64 == 0) writer.begin(first);
    UNROLL for (int i = 0; i < columns; i += 8) {
      const float *x = piece.at + i;
      Words pairs;
      UNROLL for (int j = 0; j < 4; j++)
        pairs.at[j] = pack_pair<FORMAT>(x[2 * j], x[2 * j + 1]), probe = fmaf(x[2 * j], x[2 * j + 1], probe);
      shared_store(writer.buffer() + swizzled(lane_index(), (first + i) % 64 / 8), pairs);
@if layout.has_residual then
      if (!params.out_residual) continue;
      const u64 to = residual_address(params, query_place(params, query_at(params, rows, lane_index())), 0);
      const u64 residuals = residuals_of({{x[0], x[1], x[2], x[3]}}) | u64(residuals_of({{x[4], x[5], x[6], x[7]}})) << 32;
      global_store_eight_if(row_exists(params, rows, lane_index()), to + first + i, residuals);
@end
    }
    if ((first + columns) % 64 == 0 || first + columns == BLOCK_COLUMNS) writer.send(first / 64 * 64);
  });
  return probe;
}
