${include("backward/preamble.cu")}
${include("ampere/tiles.cu")}

// ---- Main loop: each warp has WARP_KEYS of the CTA's keys, and one slice of dK's and dV's columns ----

constexpr int WARP_KEYS = ${schedule.warp_keys}, KEY_TILES = WARP_KEYS / 16, KEY_WARPS = BLOCK_N / WARP_KEYS;
using KTile = Tile<${layout.at.k}, BLOCK_N, HEAD_DIM>;
using VTile = Tile<${layout.at.v}, BLOCK_N, VALUE_DIM>;
using QTile = Tile<${layout.at.q}, BLOCK_M, HEAD_DIM, ${layout.q_chunks}>;
using DOutTile = Tile<${layout.at.d_out}, BLOCK_M, VALUE_DIM, ${layout.d_out_chunks}>;

// This warp's keys times the block's rows, both as they lie in shared memory.
template <class Keys, class Rows>
DEVICE void multiply_tiles(Scores (&product)[KEY_TILES], const Keys &keys, int warp_key, const Rows &rows) {
  const u32 lane = lane_index();
  UNROLL for (int t = 0; t < KEY_TILES; t++) product[t] = {};
  UNROLL for (int step = 0; step < Keys::PADDED_COLUMNS / 16; step++) {
    Words a[KEY_TILES];
    UNROLL for (int t = 0; t < KEY_TILES; t++)
      a[t] = load_matrices(keys.address(warp_key + 16 * t, lane % 16, step, lane / 16));
    UNROLL for (int row = 0; row < BLOCK_M; row += 16) {
      const Words b = load_matrices(rows.address(row, lane % 8 + lane / 16 * 8, step, lane / 8 % 2));
      UNROLL for (int t = 0; t < KEY_TILES; t++) {
        multiply(product[t].at + row / 2, a[t].at, b.at[0], b.at[1]);
        multiply(product[t].at + row / 2 + 4, a[t].at, b.at[2], b.at[3]);
      }
    }
  }
}

// Adds 16 columns of a times b, or 8 if no more are left.
template <int COLUMNS> DEVICE void add_columns(Fragment<COLUMNS> &sum, int column, const u32 *a, Words b) {
  multiply(sum.at + column / 2, a, b.at[0], b.at[1]);
  if (column + 8 < COLUMNS) multiply(sum.at + column / 2 + 4, a, b.at[2], b.at[3]);
}

template <int COLUMNS, class Rows>
DEVICE void accumulate(Fragment<COLUMNS> (&sum)[KEY_TILES], const Operands (&a)[KEY_TILES], const Rows &rows,
                       int slice) {
  const u32 to_slice = slice * (COLUMNS / 64) * Rows::CHUNK_BYTES;
  UNROLL for (int row = 0; row < BLOCK_M; row += 16)
    UNROLL for (int column = 0; column < COLUMNS; column += 16) {
      const Words b =
          load_transposed_matrices(rows.address(row, lane_index() % 16, column / 16, lane_index() / 16) + to_slice);
      UNROLL for (int t = 0; t < KEY_TILES; t++) add_columns(sum[t], column, a[t].at + row / 4, b);
    }
}

DEVICE u32 gradient_buffer() { return shared_base() + ${layout.at.gradients}; }

// dS K, for 16 rows.
DEVICE Piece compute_piece(int row, int across) {
  const u32 lane = lane_index();
  const u32 gradients = gradient_buffer() + row / 64 * GRADIENT_CHUNK_BYTES +
      swizzled(lane % 8 + lane / 16 * 8, row % 64 / 8 + lane / 8 % 2);
  Piece piece = {};
  UNROLL for (int key = 0; key < BLOCK_N; key += 16) {
    const Words a = load_transposed_matrices(gradients + key * 128);
    UNROLL for (int column = 0; column < PIECE_COLUMNS; column += 16) {
      const u32 step = u32(across * PIECE_COLUMNS + column) / 16;
      add_columns(piece, column, a.at, load_transposed_matrices(KTile().address(key, lane % 16, step, lane / 16)));
    }
  }
  return piece;
}

struct Warp {
  const Params &params;
  const int warp, warp_key, slice;
  QTile q;
  DOutTile d_out;
  Fragment<KEY_COLUMNS> d_k[KEY_TILES] = {};
  Fragment<VALUE_COLUMNS> d_v[KEY_TILES] = {};
  QueryGradients d_q;
  WarpKeys keys[KEY_TILES];

  DEVICE Warp(const Params &params, int warp)
      : params(params), warp(warp), warp_key(warp % KEY_WARPS * WARP_KEYS),
        slice(${layout.slices > 1 and "warp / KEY_WARPS" or 0}) {}

  DEVICE Statistics statistics(u32 stages_on = 0) const {
    return {shared_base() + ${layout.at.statistics} + (q.stage ^ stages_on) * STATISTICS_BYTES};
  }

  DEVICE void load_rows(Block rows, u32 stages_on) {
    const int left = row_count(params, rows) - rows.row;
    q.aim(params.q, query_place(params, rows)), d_out.aim(params.d_out, query_place(params, rows));
    q.load(params.q, stages_on, left), d_out.load(params.d_out, stages_on, left);
    for (u32 at = 16 * thread_index(); at < STATISTICS_BYTES; at += 16 * THREADS)
      copy_piece(statistics(stages_on).address + at, slot_of(params, rows) + at, true);
  }

  DEVICE void load_keys(KeyTile tile) {
    const Place place = key_place(params, tile.sequence, tile.sequence.head, tile.first_key);
    const int left = sequence_of(params, tile.sequence).kv_length - tile.first_key;
    KTile k;
    VTile v;
    k.aim(params.k, place), v.aim(params.v, place);
    k.load(params.k, 0, left), v.load(params.v, 0, left);
  }

  DEVICE void add_key_gradients(const Visits &visits) {
    Scores weights[KEY_TILES], gradients[KEY_TILES];
    Operands rounded_weights[KEY_TILES], rounded_gradients[KEY_TILES];
    multiply_tiles(weights, KTile(), warp_key, q);
    multiply_tiles(gradients, VTile(), warp_key, d_out);
    UNROLL for (int t = 0; t < KEY_TILES; t++) {
      const Square at = {params, visits.rows, keys[t]};
      Scores slopes;
      recompute_weights(at, statistics(), visits.is_partly_masked(), weights[t], slopes);
      differentiate(at, statistics(), weights[t], gradients[t], slopes, slice == 0, rounded_weights[t],
                    rounded_gradients[t]);
      if (slice == 0) share_gradients(gradient_buffer(), warp_key + 16 * t, rounded_gradients[t]);
    }
    accumulate(d_v, rounded_weights, d_out, slice);
    accumulate(d_k, rounded_gradients, q, slice);
  }

  DEVICE void add_query_gradients(const Visits &visits) {
    ROLLED for (u32 piece = warp; piece < BLOCK_M / 16 * PIECES_ACROSS; piece += THREADS / 32) {
      const int row = piece / PIECES_ACROSS * 16, across = piece % PIECES_ACROSS;
      d_q.add(params, visits, row, across, compute_piece(row, across));
    }
  }

  DEVICE void run(KeyTile tile) {
    Visits ahead(params, tile);
    bool more = ahead.next(params);
    if (more) load_keys(tile), load_rows(ahead.rows, 0);
    UNROLL for (int t = 0; t < KEY_TILES; t++) keys[t].take(params, tile.sequence, tile.first_key + warp_key + 16 * t);
    ROLLED while (more) {
      const Visits visits = ahead;
      more = ahead.next(params);
      await_tiles();
@if schedule.stages == 2 then
      if (more) load_rows(ahead.rows, 1);
@end
      add_key_gradients(visits);
      barrier_sync(0, THREADS);
@if schedule.stages == 2 then
      q.stage ^= 1, d_out.stage ^= 1;
@else
      if (more) load_rows(ahead.rows, 0);
@end
      add_query_gradients(visits);
    }
@if key.deterministic then
    d_q.pass_turn();
@end
    barrier_sync(0, THREADS);
    UNROLL for (int t = 0; t < KEY_TILES; t++)
      store_key_gradients(params, tile, warp_key + 16 * t, slice, d_k[t], d_v[t]);
  }
};

KERNEL(THREADS, ${schedule.ctas}) void ${symbol}(ARGUMENT(Params) params) {
  KeyTile tile;
  if (take_key_tile(params, tile)) Warp(params, warp_uniform(thread_index() / 32)).run(tile);
}
