// ---- Visits: a CTA owns a tile of keys, and takes it through every block of rows that sees it ----

struct KeyTile {
  Block sequence;  // with the KV head
  int first_key;
};

// Numbers the tiles of `heads` KV heads that have the same lengths. A group of heads whose rows fit in L2 goes tile by
// tile. So a causal mask's longest tiles come first, and tiles that add to the same dQ start some time apart.
DEVICE KeyTile order_tiles(const Params &params, u32 index, u32 heads, Sequence sequence) {
  constexpr u32 ROWS_IN_L2 = (${schedule.l2_mib} << 20) / (6 * HEAD_DIM + 2 * VALUE_DIM);
  const u32 tiles = tiles_holding(sequence.kv_length);
  u32 group = min(max(ROWS_IN_L2 / max(sequence.q_length, BLOCK_M) / max(params.group_size, 1), 1u), heads);
  u32 heads_before = index / (group * tiles) * group;
  u32 run = 1;  // a head's tiles that start one after another
@if key.causal then
  // The last group needs enough short tiles to level the finish, whether or not it fits. With grouped heads it is far
  // from fitting, so a run of tiles shares what the first of them brings into L2.
  constexpr u32 LAST_TILES = 256;
  constexpr int LONGEST_RUN = 8;
  const u32 last_group = (heads - min(max(LAST_TILES / tiles, 1u), heads)) / group * group;
  if (heads_before >= last_group)
    heads_before = last_group, group = heads, run = min(max(params.group_size, 1), LONGEST_RUN);
@end
  group = min(group, heads - heads_before), index -= heads_before * tiles;
  const u32 first = index / (group * run) * run;
  run = min(run, tiles - first), index -= first * group;
  return {{0, int(heads_before + index / run)}, int((first + index % run) * BLOCK_N)};
}

@if key.ragged then
DEVICE u32 blocks_of(const Params &, Spans spans) { return tiles_holding(spans.keys.length); }

DEVICE u32 key_tile_count(const Params &params) {
  return global_load_word(blocks_before(params, params.batch)) * params.kv_heads;
}

DEVICE KeyTile key_tile_at(const Params &params, u32 index) {
  Block sequence = sequence_at<true>(params, search(blocks_before(params, 0), params.batch, index / params.kv_heads));
  index -= global_load_word(blocks_before(params, sequence.batch)) * params.kv_heads;
  const KeyTile tile = order_tiles(params, index, params.kv_heads, sequence_of(params, sequence));
  sequence.head = tile.sequence.head;
  return {sequence, tile.first_key};
}
@else
DEVICE u32 key_tile_count(const Params &params) {
  return tiles_holding(params.kv_length) * params.kv_heads * params.batch;
}

DEVICE KeyTile key_tile_at(const Params &params, u32 index) {
  const KeyTile tile = order_tiles(params, index, params.batch * params.kv_heads, sequence_of(params, Block{}));
  const u32 head = tile.sequence.head;
  return {{int(head / params.kv_heads), int(head % params.kv_heads)}, tile.first_key};
}
@end

${include("work/counter.cu")}

DEVICE Counter tile_counter(const Params &params, int sweep) { return {params.workspace + 16 * sweep}; }

// There are none left once the call has lost its workspace. A tile that another call drew would be waited for in vain.
DEVICE u32 draw_tile(const Params &params, int sweep) {
  const u32 index = tile_counter(params, sweep).draw(params);
  if (index == Counter::SPOILED) give_up_workspace(params);
  return owns_workspace(params) ? index : ~0u;
}

struct RowRange { int first, end; };

// The rows whose range reaches into these keys.
DEVICE RowRange rows_seeing(const Params &params, Block block, int first_key, int last_key) {
  const Sequence sequence = sequence_of(params, block);
  if (first_key >= sequence.kv_length) return {};
  RowRange rows = {0, ${(key.window or key.chunk) and 0 or "sequence.q_length"}};
@if key.causal and not (key.window or key.chunk) then
  rows.first = max(first_key - sequence.diagonal, 0);
@elseif key.window or key.chunk then
  // Both ends of a range only ever move up, so bisection finds them.
  ROLLED for (int step = sequence.q_length; step > 0; step = step == 1 ? 0 : (step + 1) / 2) {
    const auto exists = [&](int row) { return row < sequence.q_length; };
    if (exists(rows.first + step - 1) && key_limit(params, sequence, rows.first + step - 1) <= first_key)
      rows.first += step;
    if (exists(rows.end + step - 1) && key_start(params, sequence, rows.end + step - 1) <= last_key) rows.end += step;
  }
@end
  return rows.first < sequence.q_length ? rows : RowRange{};
}

// Blocks go from the last to the first, each through all the KV head's query heads. So neighbouring tiles stay on the
// same rows of Q, dO and dQ, and a short tile never waits for a longer one to reach its next head.
// Whole warps step through them together.
struct Visits {
  Block rows;
  int first_key, first_row, end_head;
@if layout.has_tile_lists then
  u32 entry;
@end

  DEVICE Visits(const Params &params, KeyTile tile) : rows(tile.sequence), first_key(tile.first_key) {
    const RowRange range = rows_seeing(params, rows, first_key, first_key + BLOCK_N - 1);
    first_row = (u32)range.first / BLOCK_M * BLOCK_M;
    end_head = (rows.head + 1) * params.group_size, rows.head = end_head - 1;
    rows.row = blocks_in(params, range.end) * BLOCK_M;
  }
@if layout.has_tile_lists then

  DEVICE u32 entry_of(const Params &params, Block block) const {
    return load_int(list_of(params, block), 2 + first_key / BLOCK_N);
  }

  DEVICE void skip(const Params &params, u32 count) {
    const u32 blocks = (rows.head + count + params.group_size - end_head) / params.group_size;
    rows.head += count - blocks * params.group_size, rows.row -= blocks * BLOCK_M;
  }

  // Each lane looks at one of the next 32 blocks. Returns whether any is left to visit.
  DEVICE bool skip_hidden_blocks(const Params &params) {
    ROLLED while (rows.row >= first_row) {
      Visits mine = *this;
      mine.skip(params, lane_index());
      const bool visited = mine.rows.row >= first_row && entry_of(params, mine.rows) & VISITED;
      float nearest = visited ? -float(lane_index()) : -32.f;
      UNROLL for (int lanes = 1; lanes < 32; lanes *= 2) nearest = fmaxf(nearest, shuffle_xor(nearest, lanes));
      const int skipped = warp_uniform(-nearest);
      if (skipped > 0) skip(params, skipped);
      if (skipped == 32) continue;
      entry = warp_uniform(entry_of(params, rows));
      return true;
    }
    return false;
  }
@end

  DEVICE bool next(const Params &params) {
@if schedule.family == "ampere" then
    if (++rows.head == end_head) rows.head -= params.group_size, rows.row -= BLOCK_M;
    return ${layout.has_tile_lists and "skip_hidden_blocks(params)" or "rows.row >= first_row"};
@else
    // Given the plain test that `ampere` has, ptxas would reshape the warpgroups' loops.
    ROLLED for (rows.head++; rows.row >= first_row; rows.row -= BLOCK_M, rows.head -= params.group_size)
      if (rows.head < end_head) return ${layout.has_tile_lists and "skip_hidden_blocks(params)" or "true"};
    return false;
@end
  }

  DEVICE bool is_partly_masked() const { return ${layout.has_tile_lists and "entry & PARTLY_MASKED" or "false"}; }

  // How many earlier tiles visit the same rows.
  DEVICE u32 rank(const Params &params) const {
@if layout.has_tile_lists then
    return entry / EARLIER_VISIT;
@else
    return (u32)first_key / BLOCK_N - (u32)key_start(params, sequence_of(params, rows), rows.row) / BLOCK_N;
@end
  }
};
