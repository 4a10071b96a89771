// ---- Places: the row and the key of each of a thread's scores. A fragment's rows are query rows ----

using Scores = Fragment<BLOCK_N>;
using Weights = Scores::Rounded;

enum Step {
  FIRST,   // a block's first tile, in a loop that overlaps it with the end of the block before
  EDGE,    // a tile that may need the mask, or the exact softmax
  STEADY,  // a tile that needs neither
  UNSEEN,  // a tile that only other warps' rows see
};

struct Where {
  const Params &params;
  const Block rows;  // from the fragment's first on
  const Step step;
  const int tile;
};

// Finding the keys may read a list of tiles, so only code that needs them asks for this.
struct Places : Where {
  static constexpr bool KEYS_ARE_COLUMNS = true;
  const Sequence sequence;
@if layout.has_tile_lists then
  const u32 entry = list_entry(params, rows, first_tile_of(rows) + tile);
  const int first_key = key_in_entry(entry);
@else
  const int first_key = first_key_of(params, rows, tile);
@end

  DEVICE Places(Where at) : Where(at), sequence(sequence_of(params, rows)) {}

  // Rows and keys past the end stand for the last one, so that something can be read for them.
  DEVICE Block query(int i) const { return nearest_query(params, rows, Scores::lane_row(Scores::row_of(i))); }
  DEVICE int key(int i) const {
    return min(first_key + Scores::lane_column() + Scores::column_of(i), sequence.kv_length - 1);
  }

  // From the key to the row's position, as a base and a constant. Rows of one head share their base.
  static DEVICE constexpr int base_row(int r) { return ${layout.packs_heads and "r" or 0}; }
  DEVICE float base_distance(int r, int less = 0) const {
    const int row = query_at(params, rows, Scores::lane_row(r)).row;
    return row + sequence.position - first_key - Scores::lane_column() - less;
  }
  static DEVICE constexpr int further_distance(int i) {
    return Scores::row_gap(Scores::row_of(i) - base_row(Scores::row_of(i))) - Scores::column_of(i);
  }

  // The columns that a thread's row r may see, counted from its lane's first.
  DEVICE bool has_hidden_start() const {
    return ${features.have.first_key} && key_start(params, sequence, rows.row + Scores::WARP_ROWS - 1) > first_key;
  }
  DEVICE bool has_hidden_end() const { return key_limit(params, sequence, rows.row) < first_key + BLOCK_N; }
  DEVICE int first_column(int r) const {
    return key_start(params, sequence, rows.row + Scores::lane_row(r)) - first_key - Scores::lane_column();
  }
  DEVICE int end_column(int r) const {
    return key_limit(params, sequence, rows.row + Scores::lane_row(r)) - first_key - Scores::lane_column();
  }
@if layout.has_tile_lists then

  DEVICE bool is_partly_masked() const { return entry & PARTLY_MASKED; }
@end
@if layout.has_tile_lists or features.have.first_hooked_key then

  // A rolled loop collects a bit for each score, since there are no registers for all the loads at once.
  template <int FIRST_PART = 0, class Table> DEVICE void hide(Scores &scores, Table table) const {
    constexpr int AT_ONCE = Fragment<16>::SIZE, IN_A_ROW = AT_ONCE / Scores::ROWS, PARTS = 64 / IN_A_ROW;  // in a word
    if constexpr (FIRST_PART + PARTS < BLOCK_N / 16) hide<FIRST_PART + PARTS>(scores, table);
    u64 hidden[Scores::ROWS] = {}, row[Scores::ROWS];
    UNROLL for (int r = 0; r < Scores::ROWS; r++) row[r] = table.row_of(query(Scores::index_of(r, 0)));
    const int last_key = sequence_of(params, rows).kv_length - 1;
    ROLLED for (int part = FIRST_PART; part < min(BLOCK_N / 16, FIRST_PART + PARTS); part++) {
      u32 bits[Scores::ROWS] = {};
      UNROLL for (int i = 0; i < AT_ONCE; i++) {
        const u32 key = min(first_key + 16 * part + Scores::lane_column() + Scores::column_of(i), last_key);
        bits[Scores::row_of(i)] |= table.hides(row[Scores::row_of(i)], key) << Scores::rank_in_row(i);
      }
      UNROLL for (int r = 0; r < Scores::ROWS; r++) hidden[r] |= u64(bits[r]) << IN_A_ROW * (part - FIRST_PART);
    }
    UNROLL for (int i = FIRST_PART * AT_ONCE; i < min(Scores::SIZE, (FIRST_PART + PARTS) * AT_ONCE); i++)
      if (hidden[Scores::row_of(i)] >> Scores::rank_in_row(i) % 64 & 1) scores.at[i] = -infinity();
  }
@end
};
