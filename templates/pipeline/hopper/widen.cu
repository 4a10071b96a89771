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
