@local tma_load = layout.streams_keys and "tma_load_once" or "tma_load"
// One party's position in a ring. Each stage has a barrier for "full" and one for "free".
template <int STAGES, u32 BARRIERS> struct Ring {
  static constexpr u32 SIZE = STAGES;
  u32 stage = 0, lap = 0;
  u32 which = 0;  // of several such rings, which lie one after another

  DEVICE u32 full() const { return shared_base() + BARRIERS + 16 * STAGES * which + 8 * stage; }
  DEVICE u32 free() const { return full() + 8 * STAGES; }
  DEVICE void await_full() const { mbarrier_wait(full(), lap); }
  DEVICE void await_free() const { mbarrier_wait(free(), lap ^ 1); }
  DEVICE void advance() {
    if (++stage == STAGES) stage = 0, lap ^= 1;
  }
  // Every warp that uses a ring releases every stage.
  DEVICE void release() {
    mbarrier_arrive_if(lane_index() == 0, free());
    advance();
  }
  // For a ring that whole warps fill.
  DEVICE void publish() {
    warp_sync();
    mbarrier_arrive_if(lane_index() == 0, full());
    advance();
  }
  DEVICE void init(u32 users = CONSUMER_WARPS, u32 fillers = 1) {
    UNROLL for (int i = 0; i < STAGES; i++, advance()) mbarrier_init(full(), fillers), mbarrier_init(free(), users);
  }
};

@if key.paged then
// Their keys are gathered by cp.async. The gatherer does not wait for that, so whoever issues a product fences.
DEVICE bool has_small_pages(const Params &params) { return params.piece_rows < 8; }
DEVICE void fence_gathered_tiles(const Params &params) { fence_async_proxy_if(has_small_pages(params)); }

@elseif key.pass == "forward" then
DEVICE void fence_gathered_tiles(const Params &) {}

@end
// What must be done to an e4m3 tile between its landing and its use.
enum Reformat { AS_IS, TRANSPOSE, WIDEN };

// A ring of tiles, each made of chunks of ROWS rows by 128 bytes, and followed by PADDING bytes.
template <int STAGES, u32 BARRIERS, u32 FIRST, int ROWS, int CHUNKS, bool INTERLEAVED = false,
          Reformat REFORMAT = AS_IS, u32 PADDING = 0>
struct TileRing : Ring<STAGES, BARRIERS> {
  static constexpr u32 BOX_BYTES = ROWS * 128, CHUNK_BYTES = REFORMAT == TRANSPOSE ? 128 * 128 : BOX_BYTES;
  static constexpr u32 STAGE_GAP = (INTERLEAVED ? 1 : CHUNKS) * CHUNK_BYTES + PADDING;
  static constexpr u32 CHUNK_GAP = INTERLEAVED ? STAGES * CHUNK_BYTES : CHUNK_BYTES;
  // A chunk that will be widened lands in the first of the two that it becomes.
  static constexpr int SPREAD = REFORMAT == WIDEN ? 2 : 1, BOXES = (CHUNKS + SPREAD - 1) / SPREAD;

  DEVICE u32 tile() const { return shared_base() + FIRST + (STAGES * this->which + this->stage) * STAGE_GAP; }
  DEVICE u32 landed() const { return this->full() + (REFORMAT == AS_IS ? 0 : 16 * STAGES); }

  // Maps count columns of two bytes.
  DEVICE void send_boxes(const TensorMap &map, Place from, int down, int column) const {
    UNROLL for (int box = 0; box < BOXES; box++)
      ${tma_load}(tile() + box * SPREAD * CHUNK_GAP + down * 128, landed(), map, column / SPREAD + 64 * box,
               from.row, from.head, from.batch);
  }
  DEVICE void send(const TensorMap &map, Run from, int column) const { send_boxes(map, from, 0, column); }
@if key.has_own_lengths then
  DEVICE void send(ClippedMap map, Run from, int column, int first = 0, int rows = ROWS) const {
    map.cover(from, min(from.left, rows), rows,
              [&](const TensorMap &part, int down, Place corner) { send_boxes(part, corner, first + down, column); });
  }
@end

  // The barrier also waits for `more_bytes`, which the caller sends.
  template <class Map> DEVICE void load(const Map &map, Run from, int column = 0, u32 more_bytes = 0) {
    this->await_free();
    mbarrier_arrive_expecting(landed(), BOXES * BOX_BYTES + more_bytes);
    send(map, from, column);
    this->advance();
  }

@if key.paged then
  // Each lane takes a piece, whose page it has looked up.
  DEVICE void load_pages(const Params &params, ClippedMap map, Keys keys, Place from, int column = 0) {
    this->await_free();
    warp_sync();
    if (lane_index() == 0) mbarrier_arrive_expecting(landed(), BOXES * BOX_BYTES);
    warp_sync();
    for (int down = lane_index() * params.piece_rows; down < ROWS;) {
      from = checked(params, from);
      send(map, {from, from.batch < 0 ? 0 : keys.left - down}, column, down, params.piece_rows);
      down += 32 * params.piece_rows;
      if (down < ROWS) from = look_up(params, keys, down, params.piece_rows);
    }
    this->advance();
  }

@end
  DEVICE void skip() {
    this->await_full();
    warp_sync();
    this->release();
  }
};
