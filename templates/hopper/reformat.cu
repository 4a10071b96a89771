@if key.e4m3 then
// ---- Reformatters: an e4m3 wgmma wants V's keys contiguous, so each chunk is transposed where it lies ----

// A chunk is 8 x 8 squares of 16 rows by 16 bytes. One ldmatrix takes a domino of them, tall or wide, from square
// (down, across) on. Dominoes move two at a time, and one of these always vacates any place that the other needs.
struct Domino { int chunk, down, across; bool tall; };
@local dominoes = {}
@local function add(chunk, down, across, tall)
@  if 16 * down < schedule.block_n and 128 * chunk + 16 * (across & ~1) < key.value_dim then
@    dominoes[#dominoes + 1] = ("{%d, %d, %d, %s},"):format(chunk, down, across, tall)
@  end
@end
@-- Chunks go innermost. They share their addresses' swizzle, which ptxas would otherwise keep for long, and spill.
@for down = 0, 6, 2 do
@  for across = down, 6, 2 do
@    for chunk = 0, layout.value_chunks - 1 do
@      for column = across, across + 1 do
@        add(chunk, down, column, true)
@        if across > down then
@          add(chunk, column, down, false)
@        end
@      end
@    end
@  end
@end

template <int WARP> DEVICE void transpose_share(u32 tile) {
  constexpr Domino DOMINOES[] = {
@for first = 1, #dominoes, 4 do
      ${table.concat(dominoes, " ", first, math.min(first + 3, #dominoes))}
@end
  };
  constexpr int PAIRS = ${#dominoes // 2};
  constexpr int FIRST = PAIRS * WARP / REFORMATTERS * 2, END = PAIRS * (WARP + 1) / REFORMATTERS * 2;
  constexpr int AT_ONCE = ${layout.split.producer > 32 and 4 or 2};

  // ldmatrix transposes pairs of bytes, which leaves a lane with two columns of V. Half the lanes take the odd one
  // first, so that the eight rows of a store fall in different banks.
  const u32 lane = lane_index(), second = lane / 16, selector = lane < 16 ? 0x6420 : 0x7531;
  const u32 column = lane % 8 * 2 + (lane / 4 ^ lane / 8) % 2;
  const u32 row = lane % 16;
  u32 sources[] = {tile + swizzled(row, second), tile + swizzled(16 * second + row, 0)};  // wide, then tall
  u32 targets[] = {tile + swizzled(column, second), tile + swizzled(16 * second + column, 0)};
  const auto address = [](u32 corner, int chunk, int down, int across) {
    return (corner ^ 16 * across) + chunk * VRing::CHUNK_GAP + 16 * 128 * down;
  };
  UNROLL for (int first = FIRST; first < END; first += AT_ONCE) {
    pin(sources), pin(targets);  // or addresses that recur are kept, and spilled
    Words rows[AT_ONCE];
    UNROLL for (int i = 0; i < AT_ONCE && first + i < END; i++) {
      const Domino from = DOMINOES[first + i];
      rows[i] = load_transposed_matrices(address(sources[from.tall], from.chunk, from.down, from.across));
    }
    UNROLL for (int i = 0; i < AT_ONCE && first + i < END; i++) {
      const Domino from = DOMINOES[first + i];
      Words columns;
      UNROLL for (int j = 0; j < 4; j++)
        columns.at[j] = pick_bytes(rows[i].at[j / 2 * 2], rows[i].at[j / 2 * 2 + 1], selector ^ j % 2 * 0x1111);
      store_matrices(address(targets[!from.tall], from.chunk, from.across, from.down), columns);
    }
  }
}

DEVICE void transpose(u32 tile, int warp) {
@for warp = 0, layout.reformatters - 1 do
  if (warp == ${warp}) transpose_share<${warp}>(tile);
@end
}

DEVICE void reformat(const VRing &v, int warp) { transpose(v.tile(), warp); }
@if schedule.v_ahead > 0 then

// Where many blocks read each tile, this transposes it once for them all, into the workspace.
KERNEL(32 * REFORMATTERS, 1) void flasht_transpose_v(ARGUMENT(Params) params) {
  constexpr int CHUNKS = ${layout.value_chunks};
  const u32 tile = shared_base(), landed = tile + CHUNKS * VRing::CHUNK_GAP;
  if (thread_index() == 0) mbarrier_init(landed, 1);
  fence_async_proxy();
  cta_sync();
  take_turn_in_stream();

  // The last tiles go first, so that L2 is left with those that attention starts on.
  const u32 index = cta_count() - 1 - cta_index(), tiles = tiles_holding(params.kv_length);
  const int row = index % tiles * BLOCK_N, head = index / tiles % params.kv_heads, batch = index / tiles / params.kv_heads;
  if (thread_index() == 0) {
    mbarrier_arrive_expecting(landed, CHUNKS * VRing::BOX_BYTES);
    UNROLL for (int chunk = 0; chunk < CHUNKS; chunk++)
      tma_load_once(tile + chunk * VRing::CHUNK_GAP, landed, params.untransposed_v_map, 64 * chunk, row, head, batch);
  }
  mbarrier_wait(landed, 0);
  transpose(tile, warp_uniform(thread_index() / 32));
  fence_async_proxy();
  cta_sync();
  if (thread_index() > 0) return;
  UNROLL for (int chunk = 0; chunk < CHUNKS; chunk++)
    tma_store(params.v_map, tile + chunk * VRing::CHUNK_GAP, 64 * chunk, row, head, batch);
  tma_await_stores();
}
@end
@else
// ---- Reformatters: each e4m3 chunk of K and V is widened where it lies, into two ----

template <int CHUNKS, class Tiles> DEVICE void widen_tile(const Tiles &tiles, int warp) {
  // Eight lanes take half of two rows whose numbers differ in bits 0 and 2, and so meet in no bank.
  const u32 lane = lane_index(), piece = lane % 4 + lane / 8 % 2 * 4, first_row = lane / 16 * 2 ^ lane / 4 % 2 * 5;
  constexpr int GAP = 8 * REFORMATTERS, AT_ONCE = REFORMATTERS == 4 && BLOCK_N % (2 * GAP) == 0 ? 4 : 2;
  ROLLED for (int top = 8 * warp; top < BLOCK_N; top += AT_ONCE / 2 * GAP)
    UNROLL for (int chunk = 0; chunk < CHUNKS; chunk += 2) {
      const auto rows = [&](int i) { return tiles.tile() + chunk * Tiles::CHUNK_GAP + (top + i / 2 * GAP) * 128; };
      Words narrow[AT_ONCE];
      UNROLL for (int i = 0; i < AT_ONCE; i++) narrow[i] = shared_load(rows(i) + swizzled(first_row ^ i % 2, piece));
      warp_sync();
      UNROLL for (int i = 0; i < AT_ONCE; i++)
        UNROLL for (int half = 0; half < 2; half++)
          if (chunk + 1 < CHUNKS || piece < 4)
            shared_store(rows(i) + piece / 4 * Tiles::CHUNK_GAP + swizzled(first_row ^ i % 2, piece % 4 * 2 + half),
                         widen(narrow[i].at[2 * half], narrow[i].at[2 * half + 1]));
    }
}

DEVICE void reformat(const KRing &k, int warp) { widen_tile<${layout.head_chunks}>(k, warp); }
DEVICE void reformat(const VRing &v, int warp) { widen_tile<${layout.value_chunks}>(v, warp); }
@end

template <class Tiles> DEVICE void reformat_next(Tiles &tiles, int warp) {
  mbarrier_wait(tiles.landed(), tiles.lap);
  reformat(tiles, warp);
  fence_async_proxy();
  tiles.publish();
}

DEVICE void reformat_tiles(const Params &params, int warp) {
  VRing v;
@if not key.e4m3 then
  KRing k;
  bool owes_v = false;  // as the loader does
@end
  ROLLED for (TicketRing tickets;;) {
    tickets.await_full();
    const Ticket ticket = tickets.read();
    const int tiles = warp_uniform(key_tiles(params, ticket.block, BLOCK_M).count);
    const bool stops = warp_uniform(ticket.order) == STOP;
    tickets.release();
@if schedule.v_ahead > 0 then
    ROLLED for (int left = tiles; left > 0; left--) {
      if (params.transposed_v) mbarrier_wait(v.landed(), v.lap), v.publish();
      else reformat_next(v, warp);
    }
@elseif key.e4m3 then
    ROLLED for (int left = tiles; left > 0; left--) reformat_next(v, warp);
@else
    ROLLED for (int left = max(tiles, 1); left > 0; left--) {
      if (tiles > 0) reformat_next(k, warp);
      if (owes_v) reformat_next(v, warp);
      owes_v = tiles > 0;
    }
@end
    if (stops) return;
  }
}
