// Gives back what centering the keys took out of each row's scores.
struct Quantize : Feature {
@if features.have.derivative then
  // A modifier that is not linear needs the scores as they were.
  PerRow offsets = {};

  DEVICE void begin_block(const Params &params, Block rows) {
    UNROLL for (int r = 0; r < PerRow::SIZE; r++) {
      const Block query = nearest_query(params, rows, Scores::lane_row(r));
      const u64 index = first_lse(params, query) + query.row;
      offsets.at[r] = row_exists(params, rows, 0) ? load_float(params.score_offsets, index) : 0.f;
    }
  }

  DEVICE void on_scores(Where, Scores &scores, Scores &) const {
    UNROLL for (int i = 0; i < Scores::SIZE; i++) scores.at[i] += offsets.at[Scores::row_of(i)];
  }
@else
  // Only the LSE shows it.
  DEVICE void on_result(const Params &params, Result &row) const {
    if (row.exists && row.lse != -infinity()) row.lse += load_float(params.score_offsets, row.index);
  }
@end
};
