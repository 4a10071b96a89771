// A counter in the workspace, which starts at the call's number. A draw adds 1 to its lower half and that number to its
// upper half, so a draw by any other call spoils it for good.
struct Counter {
  static constexpr u32 SPOILED = ~0u;
  const u64 address;

  DEVICE void open(const Params &params) const { global_store_wide(address, params.call); }
  DEVICE void close() const { global_store_wide(address, 0); }

  DEVICE u32 draw(const Params &params) const {
    const u64 drawn = global_fetch_add_wide(address, params.call << 32 | 1) - params.call;
    return drawn >> 32 == (u32)drawn * (u32)params.call ? drawn : SPOILED;
  }
};
