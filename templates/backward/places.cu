// ---- Places: the row and the key of each of a thread's scores. They are transposed: a fragment's rows are keys, and
// its columns are query rows. Weights and score gradients are then A operands for dV and dK as they stand ----

// A warp's 16 keys, and the rows that see this lane's.
struct WarpKeys {
  int first;
  RowRange seen_by[Layout::ROWS];

  DEVICE void take(const Params &params, Block sequence, int first_key) {
    first = first_key;
    UNROLL for (int r = 0; r < Layout::ROWS; r++)
      seen_by[r] = rows_seeing(params, sequence, first + Layout::lane_row(r), first + Layout::lane_row(r));
  }
};

struct Places {
  static constexpr bool KEYS_ARE_COLUMNS = false, HAS_RANGE = ${features.have.range};
  const Params &params;
  const Block rows;  // from the fragment's first column on
  const WarpKeys keys;
  const u32 entry;  // of the tile, in the block's list
  const int first_key = keys.first;

  DEVICE Sequence sequence() const { return sequence_of(params, rows); }
  DEVICE int lane_query() const { return rows.row + Layout::lane_column(); }
  DEVICE int lane_key(int r) const { return first_key + Layout::lane_row(r); }

  // Rows and keys past the end stand for the last one, so that something can be read for them.
  DEVICE Block query(int i) const { return nearest_query(params, rows, Layout::lane_column() + Layout::column_of(i)); }
  DEVICE int key(int i) const { return min(lane_key(Layout::row_of(i)), sequence().kv_length - 1); }

  // From the key to the row's position, as a base and a constant.
  static DEVICE constexpr int base_row(int) { return 0; }
  DEVICE float base_distance(int r, int less = 0) const {
    return lane_query() + sequence().position - lane_key(r) - less;
  }
  static DEVICE constexpr int further_distance(int i) {
    return Layout::column_of(i) - Layout::row_gap(Layout::row_of(i));
  }

  // The columns that may see a thread's key r, counted from its lane's first.
  DEVICE int first_column(int r) const { return keys.seen_by[r].first - lane_query(); }
  DEVICE int end_column(int r) const {
    return HAS_RANGE ? keys.seen_by[r].end - lane_query() : lane_key(r) < sequence().kv_length ? BLOCK_M : 0;
  }

  DEVICE bool is_partly_masked() const { return ${layout.has_tile_lists and "entry & PARTLY_MASKED" or "false"}; }

  template <class Tile, class Table> DEVICE void hide(Tile &scores, Table table) const {
    UNROLL for (int i = 0; i < Tile::SIZE; i++)
      if (table.hides(table.row_of(query(i)), key(i))) scores.at[i] = -infinity();
  }
};

using Where = Places;  // the forward pass tells them apart
