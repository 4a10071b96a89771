// ---- Walk: takes a worker through its tiles from `tile` down, each with the step that it needs ----

@if key.instrument then
${include("forward/stopwatch.cu")}

@end
template <class Worker> DEVICE void walk_steady_tiles(const Params &params, Worker &worker, int tile, int last) {
  if constexpr (Max::IS_SHARED)
    if (tile >= last) worker.begin_steady();
@if key.instrument then
  start_stopwatch(params, max(tile + 1 - last, 0));
@end
  // Counted apart from `tile`: ptxas otherwise lets the last exponentials slip past the wait for P V.
  ROLLED for (int left = tile + 1 - last; left > 0; left--) worker.template step<STEADY>(left - 1 + last);
@if key.instrument then
  stop_stopwatch(params);
@end
}

template <class Worker> DEVICE void walk_tiles(const Params &params, Worker &worker, int tile, TileRange tiles) {
@if features.have.first_key and not layout.has_tile_lists then
  // Edge tiles lie on both sides of the steady ones. Going round twice saves a second copy of their step.
  ROLLED for (int last_edge = tiles.steady;; last_edge = 0) {
    ROLLED for (; tile >= last_edge; tile--) worker.template step<EDGE>(tile);
    if (tile < 0) return;
    walk_steady_tiles(params, worker, tile, tiles.last_steady);
    tile = min(tile, tiles.last_steady - 1);
  }
@else
  ROLLED for (; tile >= tiles.steady; tile--) worker.template step<EDGE>(tile);
  walk_steady_tiles(params, worker, tile, 0);
@end
}
