// ---- Mask: hides the scores that a row must not see. Each pass's Places say where those lie ----

// It comes first, since a hidden score is minus infinity whatever the scale's sign.
template <class Tile> DEVICE void make_scale_positive(const Params &params, Tile &scores) {
  if (params.scale < 0)
    UNROLL for (int i = 0; i < Tile::SIZE; i++) scores.at[i] = -scores.at[i];
}

template <bool START, bool END, class Tile> DEVICE void hide_out_of_range(Places at, Tile &scores) {
  int first[Tile::ROWS], end[Tile::ROWS];
  UNROLL for (int r = 0; r < Tile::ROWS; r++) {
    if (START) first[r] = at.first_column(r);
    if (END) end[r] = at.end_column(r);
  }
  UNROLL for (int i = 0; i < Tile::SIZE; i++) {
    const int r = Tile::row_of(i), column = Tile::column_of(i);
    if ((START && column < first[r]) || (END && column >= end[r])) scores.at[i] = -infinity();
  }
}

template <class Tile> DEVICE void hide_masked(Places at, Tile &scores) {
@for _, feature in ipairs(features:with("mask")) do
  if (at.is_partly_masked()) ${feature.name}_bytes(at.params).hide(at, scores);
@end
}

template <class Tile> DEVICE void mask(Places at, Tile &scores) {
@if key.pass == "forward" then
  hide_masked(at, scores);
  if (at.has_hidden_start()) hide_out_of_range<true, false>(at, scores);
  if (at.has_hidden_end()) hide_out_of_range<false, true>(at, scores);
@else
  hide_out_of_range<${features.have.range}, true>(at, scores);
  hide_masked(at, scores);
@end
}
