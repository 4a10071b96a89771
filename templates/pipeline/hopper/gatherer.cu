// ---- Gatherer: TMA is too slow for pages of a few keys, so a warp's lanes copy those 16 bytes at a time ----

DEVICE bool has_small_pages(const Params &params) { return params.piece_rows < 8; }

// COLUMNS is the cache's width, in columns of two bytes.
template <class Tiles, int COLUMNS> struct Gatherer {
  const Params &params;
  const Tensor &cache;
  Tiles tiles;
  u32 owed = 0;  // the barrier of the tile that is under way

  DEVICE void publish() const {
    fence_async_proxy();
    warp_sync();
    mbarrier_arrive_if(lane_index() == 0, owed);
  }

  // Each lane has the address of one of these 32 rows, or 0.
  DEVICE void copy_rows(int first_row, u64 own, int first_column) const {
    const u32 piece = lane_index() % 8, column = first_column / Tiles::SPREAD + 8 * piece;
    ROLLED for (int down = 0; down < min(BLOCK_N - first_row, 32); down += 16)
      UNROLL for (int four = 0; four < 16; four += 4) {
        const u32 row = four + lane_index() / 8, to = tiles.tile() + (first_row + down) * 128 + swizzled(row, piece);
        const u64 from = from_lane(own, down + row) | u64(from_lane(own >> 32, down + row)) << 32;
        UNROLL for (int box = 0; box < Tiles::BOXES; box++)
          copy_async(to + box * Tiles::SPREAD * Tiles::CHUNK_GAP, from + 2 * (column + 64 * box),
                     from && column + 64 * box < COLUMNS);
      }
  }

  DEVICE void load(Keys keys, int first_column) {
    constexpr int ROUNDS = (BLOCK_N + 31) / 32;
    Place places[ROUNDS];
    UNROLL for (int i = 0; i < ROUNDS; i++) places[i] = look_up(params, keys, min(int(32 * i + lane_index()), BLOCK_N - 1), 1);
    tiles.await_free();
    UNROLL for (int i = 0; i < ROUNDS; i++) {
      const Place place = checked(params, places[i]);
      copy_rows(32 * i, place.batch < 0 ? 0 : row_address(cache, place, 0), first_column);
    }
    await_earlier_copies();
    if (owed) publish();
    owed = tiles.landed();
    tiles.advance();
    if (Tiles::SIZE < 3) finish();  // the next stage is not free until this tile is needed
  }

  DEVICE void finish() {
    await_copies();
    if (owed) publish();
    owed = 0;
  }

  // One warp of the CTA asks for the next item.
  DEVICE void load_block(Block block, int count, int first_column, bool asks) {
    asks &= lane_index() == 0;
    mbarrier_arrive_if(asks && count == 0, work_wanted());
    ROLLED for (int tile = count - 1; tile >= 0; tile--) {
      mbarrier_arrive_if(asks && tile == min(count - 1, LEAD), work_wanted());
      load(key_place(params, block, kv_head_of(params, block.head), first_key_of(params, block, tile)), first_column);
    }
    finish();
  }
};

constexpr int ELEMENTS_IN_A_COLUMN = ${layout.has_e4m3 and 2 or 1};
using KeyGatherer = Gatherer<KRing, HEAD_DIM / ELEMENTS_IN_A_COLUMN>;
