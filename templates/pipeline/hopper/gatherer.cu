// ---- Gatherer: TMA is too slow for pages of a few keys, so a warp's lanes copy those 16 bytes at a time ----

// COLUMNS is the cache's width, in columns of two bytes.
template <class Tiles, int COLUMNS> struct Gatherer {
  static constexpr int ROUNDS = (BLOCK_N + 31) / 32;
  static constexpr bool IS_WHOLE = COLUMNS == 64 * Tiles::BOXES;  // no box reaches past the last column
  static constexpr bool STAYS_ROLLED = ${layout.has_lean_loader == true};  // unrolled copies hold more registers
  const Params &params;
  const Tensor &cache;
  const ClippedMap map;
  const u64 step = map.row_steps ? cache.row_stride / map.row_steps : cache.batch_stride;  // from entry to entry
  Tiles tiles;
  u64 head;
  int pages[ROUNDS];  // of the next tile's rows

  static DEVICE int row_of(int round) { return min(int(32 * round + lane_index()), BLOCK_N - 1); }
  DEVICE Keys keys_of(Block block, int tile) const { return key_place(params, block, 0, first_key_of(params, block, tile)); }

  // Each lane has one of these 32 rows, as its number among the entries of the cache's map, or -1.
  template <bool ALL_EXIST> DEVICE void copy_rows(int first_row, int down, int own, int first_column) const {
    const u32 piece = lane_index() % 8, column = first_column / Tiles::SPREAD + 8 * piece;
    const int entry = from_lane(own, down + lane_index() / 8);
    const u32 to = tiles.tile() + (first_row + (down & ~7)) * 128 + swizzled(down % 8 + lane_index() / 8, piece);
    UNROLL for (int box = 0; box < Tiles::BOXES; box++)
      copy_async(to + box * Tiles::SPREAD * Tiles::CHUNK_GAP, head + 2 * column + (u32)entry * step + 128 * box,
                 (ALL_EXIST || entry >= 0) && (IS_WHOLE || column + 64 * box < COLUMNS));
  }

  DEVICE void look_ahead(Block block, int tile) {
    UNROLL for (int i = 0; i < ROUNDS; i++) pages[i] = look_up(params, keys_of(block, tile), row_of(i), 1).batch;
  }

  DEVICE void load(Block block, int tile, int first_column) {
    int entries[ROUNDS], least = 0;
    UNROLL for (int i = 0; i < ROUNDS; i++) {
      const int page = checked(params, {pages[i]}).batch, row = u32(keys_of(block, tile).slot + row_of(i)) % params.page_size;
      entries[i] = page < 0 ? -1 : page * map.batch_steps + row * map.row_steps, least = min(least, entries[i]);
    }
    if (tile > 0) look_ahead(block, tile - 1);
    tiles.await_free();
    if (STAYS_ROLLED || warp_any(least < 0)) {
      UNROLL for (int i = 0; i < ROUNDS; i++)
        ROLLED for (int down = 0; down < min(BLOCK_N - 32 * i, 32); down += 4)
          copy_rows<false>(32 * i, down, entries[i], first_column);
    } else {
      UNROLL for (int row = 0; row < BLOCK_N; row += 4) copy_rows<true>(row & ~31, row % 32, entries[row / 32], first_column);
    }
    mbarrier_await_copies(tiles.landed());
    warp_sync();
    mbarrier_arrive_if(lane_index() == 0, tiles.landed());
    tiles.advance();
  }

  // One warp of the CTA asks for the next item.
  DEVICE void load_block(Block block, int count, int first_column, bool asks) {
    asks &= lane_index() == 0;
    mbarrier_arrive_if(asks && count == 0, work_wanted());
    head = cache.address + kv_head_of(params, block.head) * cache.head_stride;
    if (count > 0) look_ahead(block, count - 1);
    ROLLED for (int tile = count - 1; tile >= 0; tile--) {
      mbarrier_arrive_if(asks && tile == min(count - 1, LEAD), work_wanted());
      load(block, tile, first_column);
    }
  }
};

constexpr int ELEMENTS_IN_A_COLUMN = ${layout.has_e4m3 and 2 or 1};
using KeyGatherer = Gatherer<KRing, HEAD_DIM / ELEMENTS_IN_A_COLUMN>;
