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

// A ring of tiles, each made of chunks of ROWS rows by 64 columns.
template <int STAGES, u32 BARRIERS, u32 FIRST, int ROWS, int CHUNKS, bool INTERLEAVED = false>
struct TileRing : Ring<STAGES, BARRIERS> {
  static constexpr u32 CHUNK_BYTES = ROWS * 128;
  static constexpr u32 CHUNK_GAP = INTERLEAVED ? STAGES * CHUNK_BYTES : CHUNK_BYTES;

  DEVICE u32 tile() const { return shared_base() + FIRST + this->stage * (INTERLEAVED ? 1 : CHUNKS) * CHUNK_BYTES; }
  DEVICE void load(const TensorMap &map, Place from) {
    this->await_free();
    mbarrier_arrive_expecting(this->full(), CHUNKS * CHUNK_BYTES);
    UNROLL for (int chunk = 0; chunk < CHUNKS; chunk++)
      tma_load(tile() + chunk * CHUNK_GAP, this->full(), map, 64 * chunk, from.row, from.head, from.batch);
    this->advance();
  }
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
  DEVICE u32 failure_flag() const { return slot() + 32; }
@end
  DEVICE Ticket read() const {
    const Words words = shared_load(slot());
    Block block = {(int)words.at[0], (int)words.at[1], (int)words.at[2]};
@if key.ragged then
    const Words spans = shared_load(slot() + 16);
    block.q_start = spans.at[0], block.q_length = spans.at[1];
    block.kv_start = spans.at[2], block.kv_length = spans.at[3];
@end
    return {block, (int)words.at[3]};
  }
  DEVICE void post(Ticket ticket) {
    const Block &block = ticket.block;
    shared_store(slot(), {{(u32)block.batch, (u32)block.head, (u32)block.row, (u32)ticket.order}});
@if key.ragged then
    shared_store(slot() + 16, {{(u32)block.q_start, (u32)block.q_length, (u32)block.kv_start, (u32)block.kv_length}});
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
