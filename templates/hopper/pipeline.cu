// ---- Pipeline: rings of buffers in shared memory, between the producers and the consumers ----

constexpr int GROUPS = ${layout.groups}, CONSUMER_WARPS = 4 * GROUPS, THREADS = ${layout.threads};

// One party's position in a ring. Each stage has a barrier for "full" and one for "free".
template <int STAGES, u32 BARRIERS> struct Ring {
  u32 stage = 0, lap = 0;

  DEVICE u32 full() const { return shared_base() + BARRIERS + 8 * stage; }
  DEVICE u32 free() const { return full() + 8 * STAGES; }
  DEVICE void await_full() const { mbarrier_wait(full(), lap); }
  DEVICE void await_free() const { mbarrier_wait(free(), lap ^ 1); }
  DEVICE void advance() {
    if (++stage == STAGES) stage = 0, lap ^= 1;
  }
  // Every consumer warp releases every stage.
  DEVICE void release() {
    mbarrier_arrive_if(lane_index() == 0, free());
    advance();
  }
  DEVICE void init() {
    UNROLL for (int i = 0; i < STAGES; i++, advance()) mbarrier_init(full(), 1), mbarrier_init(free(), CONSUMER_WARPS);
  }
};

@if key.cache then
struct Steps { int entry, row; };

@end
// A ring of tiles, each made of chunks of ROWS rows by 64 columns.
template <int STAGES, u32 BARRIERS, u32 FIRST, int ROWS, int CHUNKS, bool INTERLEAVED = false>
struct TileRing : Ring<STAGES, BARRIERS> {
  static constexpr u32 CHUNK_BYTES = ROWS * 128;
  static constexpr u32 CHUNK_GAP = INTERLEAVED ? STAGES * CHUNK_BYTES : CHUNK_BYTES;

  DEVICE u32 tile() const { return shared_base() + FIRST + this->stage * (INTERLEAVED ? 1 : CHUNKS) * CHUNK_BYTES; }
  DEVICE void load(const TensorMap &map, Place from, int column = 0) {
    this->await_free();
    mbarrier_arrive_expecting(this->full(), CHUNKS * CHUNK_BYTES);
    UNROLL for (int chunk = 0; chunk < CHUNKS; chunk++)
      tma_load(tile() + chunk * CHUNK_GAP, this->full(), map, column + 64 * chunk, from.row, from.head, from.batch);
    this->advance();
  }
@if key.cache then

  // A cache's map has pieces of rows that may end at any key (runtime/tensor_maps.c), so TMA fills the rest with zeros.
  DEVICE void load_piece(const TensorMap &map, Steps steps, int piece_rows, Place from, int left, int down, int column) const {
    const int count = from.batch < 0 ? 0 : min(left - down, piece_rows);
    const int end = count > 0 ? from.batch * steps.entry + (from.row + count) * steps.row : 0;
    UNROLL for (int chunk = 0; chunk < CHUNKS; chunk++)
      tma_load(tile() + chunk * CHUNK_GAP + down * 128, this->full(), map, column + 64 * chunk, piece_rows - count, from.head, end);
  }

  DEVICE void load(const Params &params, const TensorMap &map, Steps steps, Keys keys, int column = 0) {
@  if key.paged then
    // Each lane takes a piece, and looks its page up before the wait.
    int down = lane_index() * params.piece_rows;
    Place from = cache_place(params, keys, min(down, ROWS - 1));
    this->await_free();
    warp_sync();
    if (lane_index() == 0) mbarrier_arrive_expecting(this->full(), CHUNKS * CHUNK_BYTES);
    warp_sync();
    while (down < ROWS) {
      load_piece(map, steps, params.piece_rows, from, keys.left, down, column);
      down += 32 * params.piece_rows;
      if (down < ROWS) from = cache_place(params, keys, down);
    }
@  else
    this->await_free();
    mbarrier_arrive_expecting(this->full(), CHUNKS * CHUNK_BYTES);
    load_piece(map, steps, ROWS, cache_place(params, keys, 0), keys.left, 0, column);
@  end
    this->advance();
  }

@end
  DEVICE void skip() {
    this->await_full();
    warp_sync();
    this->release();
  }
};

using QRing = TileRing<${schedule.q_stages}, ${layout.at.q_barriers}, ${layout.at.q}, BLOCK_M, ${layout.head_chunks}>;
using KRing = TileRing<${schedule.stages}, ${layout.at.k_barriers}, ${layout.at.k}, BLOCK_N, ${layout.head_chunks}>;
using VRing = TileRing<${schedule.stages}, ${layout.at.v_barriers}, ${layout.at.v}, BLOCK_N, ${layout.value_chunks},
                       ${layout.interleaved}>;

// A ticket tells the CTA what to do next. PAUSE and STOP carry a block past the last row, which has no keys.
enum Order : int { COMPUTE, COMPUTE_EXACTLY, PAUSE, STOP };
struct Ticket {
  Block block;
  int order;
};

constexpr int TICKET_SLOTS = ${layout.ticket_slots};
struct TicketRing : Ring<TICKET_SLOTS, ${layout.at.ticket_barriers}> {
  DEVICE u32 slot() const { return shared_base() + ${layout.at.tickets} + ${layout.ticket_bytes} * stage; }
@if schedule.max == "frozen" then
  DEVICE u32 failure_flag() const { return slot() + ${layout.ticket_bytes - 16}; }
@end
@local fields = {}
@for index, field in ipairs(layout.block_fields) do
@  fields[index] = "ticket.block." .. field
@end
@table.insert(fields, 4, "ticket.order")
  DEVICE Ticket read() const {
    Ticket ticket;
    Words words;
@for index, field in ipairs(fields) do
@  if index % 4 == 1 then
    words = shared_load(slot() + ${4 * (index - 1)});
@  end
    ${field} = words.at[${(index - 1) % 4}];
@end
    return ticket;
  }
  DEVICE void post(Ticket ticket) {
@for first = 1, #fields, 4 do
    shared_store(slot() + ${4 * (first - 1)}, {{(u32)${table.concat(fields, ", (u32)", first, math.min(first + 3, #fields))}}});
@end
    mbarrier_arrive_if(true, full());
    advance();
  }
};

// The K and V loader asks for each ticket just in time, so that no CTA hoards work.
DEVICE u32 ticket_wanted() { return shared_base() + ${layout.at.wanted_barrier}; }
@if layout.ones_bytes > 0 then

constexpr u32 ONES_BYTES = ${layout.ones_bytes};
DEVICE u32 ones_block() { return shared_base() + ${layout.at.ones}; }
@end

DEVICE void init_shared_memory() {
  if (thread_index() == 0) {
    QRing().init(), KRing().init(), VRing().init(), TicketRing().init();
    mbarrier_init(ticket_wanted(), 1);
@if schedule.max == "frozen" then
    for (TicketRing tickets; tickets.lap == 0; tickets.advance()) shared_store_word(tickets.failure_flag(), 0);
@end
  }
@if layout.ones_bytes > 0 then
  for (u32 at = 16 * thread_index(); at < ONES_BYTES; at += 16 * THREADS)
    shared_store(ones_block() + at, {{ONES, ONES, ONES, ONES}});
@end
  fence_async_proxy();
  cta_sync();
}
