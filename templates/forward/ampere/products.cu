@local held = layout.q_register_steps
// ---- Products: S = Q K^T and O += P V. Each piece of K or V is read once, for all of a warp's row tiles ----

constexpr int WARP_ROWS = ${schedule.warp_rows}, ROW_TILES = WARP_ROWS / 16;
using QTile = SharedTile<${layout.at.q}, BLOCK_M, HEAD_DIM>;
using KTile = SharedTile<${layout.at.k}, BLOCK_N, HEAD_DIM, ${layout.head_chunks}, ${key.e4m3_kv and 1 or 2}>;
using VTile = SharedTile<${layout.at.v}, BLOCK_N, BLOCK_COLUMNS, ${layout.value_chunks}, ${key.e4m3_kv and 1 or 2}>;

${include("pipeline/ampere/multiply.cu")}

struct Query {
  const int warp_row;
@if held > 0 then
  Words held[${held}][ROW_TILES];  // the first ${16 * held} columns
@end

  DEVICE Words read(int row_tile, int step) const {
    return load_matrices(QTile().address(warp_row + 16 * row_tile, lane_index() % 16, step, lane_index() / 16));
  }

  DEVICE void hold() {
@if held > 0 then
    await_tiles();
    UNROLL for (int r = 0; r < ROW_TILES; r++)
      UNROLL for (int step = 0; step < ${held}; step++) held[step][r] = read(r, step);
@end
  }

  // Adds 16 columns' share to the scores of 16 keys.
  static DEVICE void add_step(Scores (&scores)[ROW_TILES], const Words (&q)[ROW_TILES], const KTile &k,
                              int key, int step) {
    const u32 lane = lane_index();
    const Words keys = load_matrices(k.address(key, lane % 8 + lane / 16 * 8, step, lane / 8 % 2));
    UNROLL for (int r = 0; r < ROW_TILES; r++) {
      multiply(scores[r].at + key / 2, q[r].at, keys.at[0], keys.at[1]);
      multiply(scores[r].at + key / 2 + 4, q[r].at, keys.at[2], keys.at[3]);
    }
  }

  DEVICE void compute_scores(Scores (&scores)[ROW_TILES], const KTile &k) const {
    UNROLL for (int r = 0; r < ROW_TILES; r++) scores[r] = {};
@if held < layout.q_steps then
    UNROLL for (int step = ${held}; step < ${layout.q_steps}; step++) {
      Words q[ROW_TILES];
      UNROLL for (int r = 0; r < ROW_TILES; r++) q[r] = read(r, step);
      UNROLL for (int key = 0; key < BLOCK_N; key += 16) add_step(scores, q, k, key, step);
    }
@end
@if held > 0 then
    // Key by key, so that the first scores' softmax can run beside the later ones' MMAs.
    UNROLL for (int key = 0; key < BLOCK_N; key += 16)
      UNROLL for (int step = 0; step < ${held}; step++) add_step(scores, held[step], k, key, step);
@end
  }
};

DEVICE void accumulate_output(Output (&output)[ROW_TILES], const Weights (&weights)[ROW_TILES], const VTile &v) {
  UNROLL for (int key = 0; key < BLOCK_N; key += 16) {
    UNROLL for (int column = 0; column < BLOCK_COLUMNS; column += 16) {
      const Words values = load_transposed_matrices(v.address(key, lane_index() % 16, column / 16, lane_index() / 16));
      UNROLL for (int r = 0; r < ROW_TILES; r++) {
        multiply(output[r].at + column / 2, weights[r].at + key / 4, values.at[0], values.at[1]);
        if (column + 8 < BLOCK_COLUMNS)
          multiply(output[r].at + column / 2 + 4, weights[r].at + key / 4, values.at[2], values.at[3]);
      }
    }
@if layout.sum_column then
    // The row sum, as a product with ones.
    UNROLL for (int r = 0; r < ROW_TILES; r++)
      multiply(output[r].at + SUM_COLUMN / 2, weights[r].at + key / 4, ONES, ONES);
@end
  }
}
