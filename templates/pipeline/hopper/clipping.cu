// ---- Clipping: rows past a sequence's end may hold NaN, so they load as zero, and are never stored ----

// The entries of such a tensor's map overlap: one begins at every row, and is one box long. A box that starts within
// the entry that ends with the sequence therefore runs off the map just there.
struct ClippedMap {
  const TensorMap &boxes;
  const StripMaps &strips;  // plain maps, for a sequence that ends before the first entry does
  const int batch_steps, row_steps;  // the tensor's strides, in entries

  // For a box of `size` rows, of which `count` exist. Its batch is negative if there is no such entry.
  DEVICE Place corner(Place first, int count, int size) const {
    const int entry = count > 0 ? first.batch * batch_steps + (first.row + count - size) * row_steps : 0;
    return {entry, first.head, size - count};
  }

  // Calls copy(map, down, corner) for each box or strip.
  template <class Copy> DEVICE void cover(Place first, int count, int size, Copy copy) const {
    const Place whole = corner(first, count, size);
    if (whole.batch >= 0) return copy(boxes, 0, whole);
    ROLLED for (int down = 0; down < size;) {
      const bool eight = down + 8 <= (down < count ? count : size);
      const int row = down < count ? first.row + down : -8;
      copy(eight ? strips.eight_rows : strips.one_row, down, {first.batch, first.head, row});
      down += eight ? 8 : 1;
    }
  }
};
