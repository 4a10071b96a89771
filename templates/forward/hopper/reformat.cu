@if key.e4m3 then
// ---- Reformatters: an e4m3 wgmma wants V's keys contiguous, so each chunk is transposed where it lies ----

// A chunk is 8 x 8 squares of 16 rows by 16 bytes. A move takes two of them to their mirror images. No move overwrites
// what another reads, so loads can run ahead.
struct Square {
  int down, across;
  DEVICE u32 offset(bool mirrored) const { return mirrored ? 2048 * across + 16 * down : 2048 * down + 16 * across; }
};
struct Move { int chunk; Square first, second; };
@local moves = {}
@for index, move in ipairs(layout.moves) do
@  local one, other = table.unpack(move.squares)
@  moves[index] = ("{%d, {%d, %d}, {%d, %d}},"):format(move.chunk, one.down, one.across, other.down, other.across)
@end

// A lane's offset in a move's first square, or for the upper lanes in its second. Each comes from the one before.
struct Corner {
  u32 offset;
  u32 first = 0, to_second = 0;  // known when compiling

  DEVICE u32 move_to(Move move, bool mirrored, u32 upper) {
    const u32 next = move.first.offset(mirrored), apart = next ^ move.second.offset(mirrored);
    offset ^= upper & (to_second ^ apart) ^ (first ^ next);
    first = next, to_second = apart;
    return offset + move.chunk * VRing::CHUNK_GAP;
  }
};

template <int WARP> DEVICE void transpose_share(u32 tile) {
  constexpr Move MOVES[] = {
@for first = 1, #moves, 5 do
      ${table.concat(moves, " ", first, math.min(first + 4, #moves))}
@end
  };
  constexpr int FIRST = ${#moves} * WARP / REFORMATTERS, END = ${#moves} * (WARP + 1) / REFORMATTERS;
  constexpr int AHEAD = ${math.min(layout.split.producer // 8 - 1, 4)};  // as registers allow

  // ldmatrix transposes pairs of bytes, which leaves a lane with two columns of V. Half the lanes take the odd one
  // first, so that the eight rows of a store fall in different banks.
  const u32 lane = lane_index(), selector = lane < 16 ? 0x6420 : 0x7531;
  Corner from = {swizzled(lane % 16, 0)}, to = {swizzled(lane % 8 * 2 + (lane / 4 ^ lane / 8) % 2, 0)};
  u32 upper = 0 - lane / 16;
  Words rows[AHEAD];
  UNROLL for (int i = FIRST - AHEAD; i < END; i++) {
    pin(from.offset), pin(to.offset), pin(upper);  // or offsets that recur are kept, and spilled
    Words &held = rows[(i + AHEAD) % AHEAD], columns;
    UNROLL for (int j = 0; i >= FIRST && j < 4; j++)
      columns.at[j] = pick_bytes(held.at[j / 2 * 2], held.at[j / 2 * 2 + 1], selector ^ j % 2 * 0x1111);
    if (i + AHEAD < END) held = load_transposed_matrices(tile + from.move_to(MOVES[i + AHEAD], false, upper));
    if (i >= FIRST) store_matrices(tile + to.move_to(MOVES[i], true, upper), columns);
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
  await_predecessor(params);

  // The last tiles go first, so that L2 is left with those that attention starts on.
  const u32 index = cta_count() - 1 - cta_index(), tiles = tiles_holding(params.kv_length);
  const int row = index % tiles * BLOCK_N, head = index / tiles % params.kv_heads;
  const int batch = index / tiles / params.kv_heads;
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
${include("pipeline/hopper/widen.cu")}

DEVICE void reformat(const KRing &k, int warp) { widen_tile<${layout.head_chunks}>(k, warp); }
DEVICE void reformat(const VRing &v, int warp) { widen_tile<${layout.value_chunks}>(v, warp); }
@end

// A position in a ring as one number. ptxas keeps that in a uniform register, and would spill a separate lap.
template <class Slots> struct Cursor {
  u32 steps = 0;

  DEVICE Slots next() {
    Slots slot;
    slot.lap = steps >= Slots::SIZE, slot.stage = slot.lap ? steps - Slots::SIZE : steps;
    steps = steps == 2 * Slots::SIZE - 1 ? 0 : steps + 1;
    return slot;
  }
};

template <class Tiles> DEVICE void reformat_and_publish(Tiles tile, int warp, bool needed = true) {
  mbarrier_wait(tile.landed(), tile.lap);
  if (needed) reformat(tile, warp), fence_async_proxy();
  tile.publish();
}

DEVICE void reformat_tiles(const Params &params, int warp) {
  Cursor<VRing> v;
@if not key.e4m3 then
  Cursor<KRing> k;
  bool owes_v = false;  // as the loader does
@end
  ROLLED for (Cursor<WorkQueue> queue;;) {
    WorkQueue slot = queue.next();
    slot.await_full();
    const WorkItem item = slot.read();
    const int tiles = warp_uniform(key_tiles(params, item.block, BLOCK_M).count);
    const bool stops = warp_uniform(item.order) == STOP;
    slot.release();
@if key.e4m3 then
    if (stops) return;
    ROLLED for (int left = tiles; left > 0; left--)
      reformat_and_publish(v.next(), warp${schedule.v_ahead > 0 and ", !params.transposed_v" or ""});
@else
    ROLLED for (int left = max(tiles, 1); left > 0; left--) {
      if (tiles > 0) reformat_and_publish(k.next(), warp);
      if (owes_v) reformat_and_publish(v.next(), warp);
      owes_v = tiles > 0;
    }
    if (stops) return;
@end
  }
}
