// ---- Results: dK and dV leave from registers, and dQ is added up in the slots and rounded by the kernel after ----

// A warp's share of dK's and dV's columns.
constexpr int KEY_COLUMNS = ${layout.key_columns}, VALUE_COLUMNS = ${layout.value_columns};

struct GradientRows {
  const Tensor &tensor;
  const Place place;
  const int rows_left, first_column, end_column;
  const u32 staging;  // 16 rows of this warp's own

  DEVICE u32 buffer() const { return staging; }
  DEVICE bool has(int row, int column) const { return row < rows_left && first_column + column < end_column; }
  DEVICE u64 address(int row, int column) const {
    return row_address(tensor, place, row) + 2 * (first_column + column);
  }
};

template <int COLUMNS> DEVICE void store_gradient(GradientRows to, const Fragment<COLUMNS> &values, float factor) {
  store_fragment<COLUMNS>(StagedWriter<GradientRows>{to}, values, {{factor, factor}});
}

// For 16 keys, once every warp is done with dS, whose buffer it takes.
DEVICE void store_key_gradients(const Params &params, KeyTile tile, int key, int slice,
                                const Fragment<KEY_COLUMNS> &d_k, const Fragment<VALUE_COLUMNS> &d_v) {
  const Place place = key_place(params, tile.sequence, tile.sequence.head, tile.first_key + key);
  const int left = sequence_of(params, tile.sequence).kv_length - tile.first_key - key;
  const u32 staging = shared_base() + ${layout.at.gradients} + (slice * BLOCK_N + key) * 128;
  store_gradient({params.d_k, place, left, slice * KEY_COLUMNS, HEAD_DIM, staging}, d_k, params.gradient_scale);
  store_gradient({params.d_v, place, left, slice * VALUE_COLUMNS, VALUE_DIM, staging}, d_v,
                 ${key.dropout and "params.dropout_gain" or "1.f"});
}

using Piece = Fragment<PIECE_COLUMNS>;

// Adds a warp's pieces of dQ into their slot.
struct QueryGradients {
@if key.deterministic then
  u64 held_turn = 0;

  // Put off until the next piece, by when the additions have landed and there is nothing to wait for.
  DEVICE void pass_turn() {
    warp_sync();
    if (held_turn && lane_index() == 0) global_count_up(held_turn);
    held_turn = 0;
  }

@end
  DEVICE void add(const Params &params, const Visits &visits, int row, int across, const Piece &piece) {
    const u64 slot = slot_of(params, visits.rows);
@if key.deterministic then
    pass_turn();
    held_turn = slot + TURNS + 4 * (row / 16 * PIECES_ACROSS + across);
    if (lane_index() == 0) global_await_count(held_turn, visits.turn(params));
    warp_sync();
@end
    const u64 sums = sums_at(slot, row, across * PIECE_COLUMNS);
    UNROLL for (int first = 0; first < Piece::SIZE; first += 4) {
      if (HEAD_DIM % PIECE_COLUMNS && across * PIECE_COLUMNS + 2 * first >= HEAD_DIM) break;
@if ptx.vector_adds then
      global_add_four(sums + 128 * first, piece.at + first);
@else
      UNROLL for (int i = first; i < first + 4; i++) global_add_float(sums + 128 * i, piece.at[i]);
@end
    }
  }
};

// A warp adds up one head's shares, in an order that never changes.
DEVICE void add_up_sinks(const Params &params) {
  constexpr u32 SHARES = BLOCK_M / 16;
  ROLLED for (u32 head = cta_index(); head < params.heads; head += cta_count()) {
    float sum = 0.f;
    for (u32 i = lane_index(); i < slots_per_head(params) * SHARES; i += 32)
      sum += load_float(slot_address(params, head * slots_per_head(params) + i / SHARES) + SINK_SHARES, i % SHARES);
    UNROLL for (int lanes = 1; lanes < 32; lanes *= 2) sum += shuffle_xor(sum, lanes);
    if (lane_index() == 0) store_float(params.d_sinks, head, sum);
  }
}

KERNEL(SLOT_THREADS, 1) void flasht_finish(ARGUMENT(Params) params) {
  if (params.d_sinks && thread_index() < 32) add_up_sinks(params);
  if (!has_slot(params)) return;
  const Block rows = rows_of_warp(params);
  if (!row_exists(params, rows, 0)) return;
  const u64 sums = sums_at(slot_address(params, cta_index()), thread_index() / 32 * 16, 0);
  Fragment<HEAD_DIM> d_q;
  UNROLL for (int first = 0; first < d_q.SIZE; first += 4) {
@if ptx.vector_adds then
    const Words words = global_load(sums + 128 * first);
    UNROLL for (int i = 0; i < 4; i++) d_q.at[first + i] = bits_to_float(words.at[i]);
@else
    UNROLL for (int i = first; i < first + 4; i++) d_q.at[i] = load_float(sums, 32 * i);
@end
  }
  const int left = row_count(params, rows) - rows.row;
  const u32 staging = shared_base() + thread_index() / 32 * 16 * 128;
  store_gradient({params.d_q, query_place(params, rows), left, 0, HEAD_DIM, staging}, d_q, params.gradient_scale);
}
