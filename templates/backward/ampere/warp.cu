// ---- Main loop: a CTA takes one tile of keys, and each warp KEY_TILES fragments of them ----

constexpr bool HAS_TWO_STAGES = ${schedule.stages == 2}, IS_SLICED = ${layout.slices > 1};
using Deltas = ${schedule.warp_keys > 16 and "LoadedValues" or "StoredValues"};

struct Warp {
  const Params &params;
  const int warp, warp_key, slice;
  QTile q;
  DOutTile d_out;
  Fragment<KEY_COLUMNS> d_k[KEY_TILES] = {};
  Fragment<VALUE_COLUMNS> d_v[KEY_TILES] = {};
  float gain = 1.f;
  WarpKeys keys[KEY_TILES];
  SumOperands p = {shared_base() + ${layout.at.weights}}, d_s = {gradient_buffer()};
  Features features;
  u64 held_counter = 0;  // of the piece of dQ that this warp added last

  DEVICE Warp(const Params &params, int warp)
      : params(params), warp(warp), warp_key(warp % KEY_WARPS * WARP_KEYS), slice(IS_SLICED ? warp / KEY_WARPS : 0) {}

  // One block of rows. With two stages the next loads meanwhile, or else this one again: a branch would keep the copies
  // from hiding between the MMAs.
  DEVICE void visit(const Visits &visits, Block next, bool has_next) {
    await_tiles();
    if constexpr (HAS_TWO_STAGES) {
      differentiate_block(visits, [&] { load_rows(has_next ? next : visits.rows, 1); });
      barrier_sync(0, THREADS);
      add_query_gradients<true>(visits);
      q.stage ^= 1, d_out.stage ^= 1;
    } else {
      differentiate_block(visits, [] {});
      if (IS_SLICED) barrier_sync(0, THREADS);
      add_key_gradients(0, PARTS);
      barrier_sync(0, THREADS);
      if (has_next) load_rows(next, 0);
      add_query_gradients<false>(visits);
    }
  }

  DEVICE Statistics statistics(u32 stages_on = 0) const {
    return {shared_base() + ${layout.at.statistics} + (q.stage ^ stages_on) * STATISTICS_BYTES};
  }

  DEVICE void load_rows(Block rows, u32 stages_on) {
    const int left = row_count(params, rows) - rows.row;
    q.aim(params.q, query_place(params, rows)), d_out.aim(params.d_out, query_place(params, rows));
    q.load(params.q, stages_on, left), d_out.load(params.d_out, stages_on, left);
    UNROLL for (u32 first = 0; first < STATISTICS_BYTES; first += 16 * THREADS) {
      const u32 at = first + 16 * thread_index();
      if (at < STATISTICS_BYTES) copy_piece(statistics(stages_on).address + at, slot_of(params, rows) + at, true);
    }
  }

  DEVICE void load_keys(KeyTile tile) {
    const Place place = key_place(params, tile.sequence, tile.sequence.head, tile.first_key);
    const int left = sequence_of(params, tile.sequence).kv_length - tile.first_key;
    KTile k;
    VTile v;
    k.aim(params.k, place), v.aim(params.v, place);
    k.load(params.k, 0, left), v.load(params.v, 0, left);
  }

  template <class Meanwhile> DEVICE void differentiate_block(const Visits &visits, Meanwhile meanwhile) {
    const Statistics mine = {statistics().address + statistic_offset(SHIFT, slice * WARP_ROWS)};
    UNROLL for (auto &sums : d_k) change_gain(sums, gain, statistics().gain());
    gain = statistics().gain();
    if (${layout.score_slices < layout.slices} && slice * WARP_ROWS >= BLOCK_M) return meanwhile();
    Scores weights[KEY_TILES], gradients[KEY_TILES];
    multiply_tiles(weights, KTile(), warp_key, q, slice);
    meanwhile();
    multiply_tiles(gradients, VTile(), warp_key, d_out, slice);
    const Normalizer normalizer(mine);
    const Deltas deltas = mine[DELTA];
    UNROLL for (int t = 0; t < KEY_TILES; t++) {
      const Places at = {params, visits.rows.down(slice * WARP_ROWS), keys[t], visits.list_entry()};
      features.begin_tile(at);
      const Scores derivatives = recompute_weights(at, features, normalizer, weights[t]);
      differentiate(at, features, deltas, gain, weights[t], gradients[t], derivatives, p.own[t], d_s.own[t]);
      share_operands(d_s.buffer, warp_key + 16 * t, slice * WARP_ROWS, d_s.own[t]);
      if (IS_SLICED) share_operands(p.buffer, warp_key + 16 * t, slice * WARP_ROWS, p.own[t]);
    }
  }

  // A part is 16 rows of dV's or dK's sum.
  static constexpr int PARTS = 2 * BLOCK_M / 16;
  DEVICE void add_key_gradients(int first_part, int end_part) {
    UNROLL for (int part = 0; part < PARTS; part++) {
      if (part < first_part || part >= end_part) continue;
      if (part < PARTS / 2) accumulate(d_v, p, warp_key, d_out, 16 * part, slice);
      else accumulate(d_k, d_s, warp_key, q, 16 * part - BLOCK_M, slice);
    }
  }

  // Put off until the next piece, by when the additions have landed and there is nothing to wait for.
  DEVICE void admit_next_rank() {
    warp_sync();
    if (held_counter && lane_index() == 0) global_count_up(held_counter);
    held_counter = 0;
  }

  // Additions leave the SM slowly, so the parts of dK and dV can go between them.
  template <bool WITH_KEYS> DEVICE void add_query_gradients(const Visits &visits) {
    constexpr int WARPS = THREADS / 32, PIECES = BLOCK_M / 16 * PIECES_ACROSS, ROUNDS = (PIECES + WARPS - 1) / WARPS;
    constexpr int FOURS = QuerySums::WIDEST / 8;
    const u64 slot = slot_of(params, visits.rows);
    const QuerySums sums = query_sums(params, visits.rows);
    const bool is_first = IN_ORDER && visits.rank(params) == 0;  // it stores, which saves zeroing the sums
    UNROLL for (int round = 0; round < ROUNDS; round++) {
      const bool exists = PIECES % WARPS == 0 || round * WARPS + warp < PIECES;
      const u32 index = exists ? round * WARPS + warp : 0;
      const int row = index / PIECES_ACROSS * 16, column = index % PIECES_ACROSS * PIECE_COLUMNS;
      Piece piece = {};
      if (exists) piece = compute_piece(row, index % PIECES_ACROSS);
      if constexpr (IN_ORDER) {
        admit_next_rank();
        if (exists) held_counter = slot + RANKS + 4 * index;
        if (exists && lane_index() == 0) await_rank(params, held_counter, visits.rank(params));
        warp_sync();
      }
      UNROLL for (int four = 0; four < FOURS; four++) {
        const int within = four / 2 * 16, r = four % 2;
        if (exists && within < sums.width(column)) {
          const u64 to = sums.four_at(row, column, within, r);
          if (is_first) store_four(sums.has(row, r), to, four_of(piece, within, r));
          else add_four(to, four_of(piece, within, r));
        }
        const int done = round * FOURS + four;
        if (WITH_KEYS) add_key_gradients(done * PARTS / (ROUNDS * FOURS), (done + 1) * PARTS / (ROUNDS * FOURS));
      }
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
      visit(visits, ahead.rows, more);
    }
    features.end_visits(params);
    if constexpr (IN_ORDER) admit_next_rank();
    await_tiles();
    UNROLL for (int t = 0; t < KEY_TILES; t++) {
      const int key = warp_key + 16 * t;
      const KeyResults results = {params, tile, key, slice, KTile().base() + (slice * BLOCK_N + key) * 128};
      results.put_d_k(d_k[t], gain), results.put_d_v(d_v[t]);
    }
  }
};
