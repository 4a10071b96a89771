// An operand in shared memory with the 128-byte swizzle. `gap` separates its 64-column chunks.
struct Operand {
  u32 word;

  static DEVICE Operand at(u32 address, u32 gap = 0) { return {(address & 0x3ffff) / 16 + (gap << 12)}; }
  DEVICE u64 descriptor(u32 bytes_on = 0, int gap_change = 0) const {
    constexpr u64 SWIZZLE_128 = 1ull << 62, EIGHT_ROWS_APART = u64(1024 / 16) << 32;
    constexpr u64 VERSION = ${layout.tensor_memory and "1ull << 46" or 0};
    return VERSION | SWIZZLE_128 | EIGHT_ROWS_APART | u32(word + bytes_on / 16 + gap_change * 4096);
  }
};

// Where columns 16 x step onward of a K-major tile begin.
template <class Tiles> DEVICE constexpr u32 step_offset(int step) {
  return step / 4 * Tiles::CHUNK_GAP + step % 4 * 32;
}

// In any other tile a step is 16 rows.
[[maybe_unused]] constexpr int STEP_BYTES = 16 * 128;
