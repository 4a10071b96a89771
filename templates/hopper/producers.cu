@local frozen = schedule.max == "frozen"
// ---- Producers: one thread deals blocks and loads Q; another loads K and V ----

@if schedule.deal == "dynamic" then
// Hands out this CTA's blocks. The first is its own; the rest come from a counter in the workspace.
// That may hold anything, so CTA 0 opens the counter at a number that chance would not leave there, and the last draw
// closes it again. A kernel to zero it would cost a launch.
struct Deck {
  static constexpr u64 OPENED = 0x7ff5c3a996d1e4b7ull;
  u32 index = cta_index();
  bool started = false;

  DEVICE bool draw(const Params &params) {
    const u32 count = block_count(params);
    if (count <= cta_count()) {
      if (started) index = count;
    } else if (!started) {
      if (index == 0) global_store_wide(params.workspace, OPENED);
    } else if (index < count) {
      const u32 drawn = global_draw(params.workspace, OPENED, count);  // one draw follows each block
      if (drawn == count - 1) global_store_wide(params.workspace, 0);
      index = cta_count() + drawn;
    }
    started = true;
    return index < count;
  }
};
@else
// Hands out this CTA's blocks, which go round the grid.
struct Deck {
  u32 index = cta_index();
  bool started = false;

  DEVICE bool draw(const Params &params) {
    const u32 count = block_count(params);
    if (started && index < count) index += cta_count();
    started = true;
    return index < count;
  }
};
@end

DEVICE void deal_blocks(const Params &params) {
  Deck deck;
  TicketRing tickets;
@if not layout.packed then
  QRing q;
@end
@if frozen then
  int pauses = 0;
@end
  ROLLED for (u32 dealt = 0;; dealt++) {
    mbarrier_wait(ticket_wanted(), ~dealt & 1);
    tickets.await_free();
    Ticket ticket = {{0, 0, int(params.q_length * rows_per_token(params))}, STOP};
@if frozen then
    // A block whose frozen maximum failed is dealt again. Until every slot has come back clean, one may yet.
    if (shared_load_word(tickets.failure_flag())) {
      shared_store_word(tickets.failure_flag(), 0);
      ticket = {tickets.read().block, COMPUTE_EXACTLY};
    } else if (deck.draw(params)) {
      ticket = {block_at(params, deck.index), COMPUTE};
    } else if (pauses < TICKET_SLOTS - 1) {
      ticket.order = PAUSE;
    }
    pauses = ticket.order == PAUSE ? pauses + 1 : 0;
@else
    if (deck.draw(params)) ticket = {block_at(params, deck.index), COMPUTE};
@end
    tickets.post(ticket);
    if (ticket.order == STOP) return;
@if not layout.packed then
    if (key_tiles(params, ticket.block, BLOCK_M).count == 0) continue;
    const Place queries = query_place(params, ticket.block);
@  if schedule.q_stages == 1 and layout.q_register_steps < layout.q_steps then
    // Q's buffer is busy until the current block ends. Meanwhile the next can get as far as L2.
    UNROLL for (int column = 0; column < ${64 * layout.head_chunks}; column += 64)
      tma_prefetch(params.q_map, column, queries.row, queries.head, queries.batch);
@  end
    q.load(params.q_map, queries);
@end
  }
}

@local function source(name)
@  local steps = ("{params.%s_entry_steps, params.%s_row_steps}"):format(name, name)
@  return key.cache and ("params, params.%s_map, %s"):format(name, steps) or ("params.%s_map"):format(name)
@end
constexpr int LEAD = 2;  // tiles' worth of time for the dealer to find the next block

@if key.paged then
// Pages take many small copies, so K and V have a whole warp each.
DEVICE void load_pages(const Params &params, bool of_keys) {
  const bool asks = of_keys && lane_index() == 0;
  KRing k;
  VRing v;
  ROLLED for (TicketRing tickets;;) {
    tickets.await_full();
    const Ticket ticket = tickets.read();
    warp_sync();
    of_keys ? tickets.advance() : tickets.release();
    if (ticket.order == STOP) return;
    const int tiles = key_tiles(params, ticket.block, BLOCK_M).count;
    const int kv_head = kv_head_of(params, ticket.block.head);
    mbarrier_arrive_if(asks && tiles == 0, ticket_wanted());

    // Pages are looked up one tile ahead.
    Keys keys;
    Place piece;
    ROLLED for (int tile = tiles; tile >= 0; tile--) {
      Keys next_keys = {};
      if (tile > 0) next_keys = key_place(params, ticket.block, kv_head, first_key_of(params, ticket.block, tile - 1));
      const Place next_piece = look_up(params, next_keys, min(int(lane_index() * params.piece_rows), BLOCK_N - 1));
      if (tile < tiles) {
        mbarrier_arrive_if(asks && tile == min(tiles - 1, LEAD), ticket_wanted());
        if (of_keys) k.load(${source("k")}, keys, piece);
        else v.load(${source("v")}, keys, piece, first_column_of(ticket.block));
      }
      keys = next_keys, piece = next_piece;
    }
  }
}
@else
// K runs one tile ahead of V, across blocks too, because that is the order of their use.
DEVICE void load_keys_and_values(const Params &params) {
  KRing k;
  VRing v;
  ${key.cache and "Keys" or "Place"} owed;
  int owed_column = 0;
  bool owes_v = false;
  ROLLED for (TicketRing tickets;; tickets.advance()) {
    tickets.await_full();
    const Ticket ticket = tickets.read();
    const int tiles = key_tiles(params, ticket.block, BLOCK_M).count;
    const int kv_head = kv_head_of(params, ticket.block.head);
    ROLLED for (int tile = tiles - 1; tile >= 0; tile--) {
      mbarrier_arrive_if(tile == min(tiles - 1, LEAD), ticket_wanted());
      const auto keys = key_place(params, ticket.block, kv_head, first_key_of(params, ticket.block, tile));
      k.load(${source("k")}, keys);
      if (owes_v) v.load(${source("v")}, owed, owed_column);
      owed = keys, owed_column = first_column_of(ticket.block), owes_v = true;
    }
    if (tiles > 0) continue;
    if (owes_v) v.load(${source("v")}, owed, owed_column);
    owes_v = false;
    if (ticket.order == STOP) return;
    mbarrier_arrive_if(true, ticket_wanted());
  }
}
@end
