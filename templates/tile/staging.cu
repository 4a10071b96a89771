// ---- Staging: a warp's 16 rows go through shared memory, so that they leave in whole cache lines ----

// Sixteen columns, as the pairs of an MMA fragment, into 16 swizzled rows.
DEVICE void stage_pairs(u32 buffer, int column, Words pairs) {
@if layout.stores_matrices then
  store_matrices(buffer + swizzled(lane_index() % 16, column % 64 / 8 + lane_index() / 16), pairs);
@else
  UNROLL for (int j = 0; j < 4; j++)
    shared_store_word(buffer + swizzled(Mma::lane_row(j % 2), column % 64 / 8 + j / 2) + 2 * Mma::lane_column(),
                      pairs.at[j]);
@end
}
