// ---- Parts: the order of a tile's visits, and their division among several items ----
//
// A visit is to one block of rows in one query head. A KV head's visits have numbers, from its last block to its first,
// and each block goes through all the query heads. Every tile follows that order, so neighbouring tiles stay on the
// same rows of Q, dO and dQ. Under a sliding range the numbers start again after a period as long as a tile's own
// visits, which keeps that true. A split tile has a part for each range of numbers.
@local sliding = features:with("most_keys")[1]

// A range of a tile's visits.
struct Part {
  int row, head, visits;  // the head is the one before its first
@if sliding then
  int first_row, last_row;  // of the tile's blocks, which go round
@end
@if features.have.orders_sums then
  int turn;  // how many earlier parts have visits
@end
};

// Where items add in order and few heads lie between them, parts of all the rows must run together.
DEVICE bool mixes_parts(const Params &params) {
  return ${features.have.orders_sums} && ${key.ragged and "" or "params.batch * "}params.kv_heads <= 2;
}

// Otherwise parts shrink steadily, so that the last ones level the finish.
DEVICE int first_number(u32 period, u32 part, u32 parts, bool are_equal) {
  const u32 whole = parts * parts, left = (parts - part) * (are_equal ? parts : parts - part);
  return period - period / whole * left - period % whole * left / whole;
}

// All of a tile's visits.
struct Course {
  int group, first_block, end_block, period, start, count, wrapped;  // the last `wrapped` have the lowest numbers
  bool has_equal_parts;

  DEVICE Course(const Params &params, Block rows, int first_key)
      : group(max(params.group_size, 1)), has_equal_parts(mixes_parts(params)) {
    const Sequence sequence = sequence_of(params, rows);
    const RowRange range = rows_seeing(params, rows, first_key, first_key + BLOCK_N - 1);
    const u32 blocks = blocks_in(params, sequence.q_length);
    first_block = (u32)range.first / BLOCK_M, end_block = blocks_in(params, range.end);
    count = max(end_block - first_block, 0) * params.group_size;
@if sliding then
    const u32 round = max(min(blocks_in(params, u32(${sliding.most_keys}) + BLOCK_N - 2) + 1, blocks), 1u);
    period = round * group, start = (blocks - end_block) % round * group, wrapped = max(count - (period - start), 0);
@else
    period = blocks * group, start = (blocks - end_block) * group, wrapped = 0;
@end
  }

  DEVICE int visits_before(u32 part, u32 parts) const {
    const int number = first_number(period, part, parts, has_equal_parts);
    return min(max(number - start, 0), count) + min(number, wrapped);
  }

  DEVICE Part part(int kv_head, u32 index, u32 parts) const {
    const int before = visits_before(index, parts);
    const u32 from_top = before - wrapped + (before < wrapped ? count : 0);
    Part part = {int(end_block - 1 - from_top / group) * BLOCK_M, int(kv_head * group + from_top % group) - 1,
                 visits_before(index + 1, parts) - before};
@if sliding then
    part.first_row = first_block * BLOCK_M, part.last_row = (end_block - 1) * BLOCK_M;
@end
@if features.have.orders_sums then
    ROLLED for (u32 i = 0; i < index; i++) part.turn += visits_before(i + 1, parts) > visits_before(i, parts);
@end
    return part;
  }
};

// Which tiles are split. runtime/parts.c sets the parameters.
@if key.ragged then
DEVICE u32 parts_of_sequence(const Params &params, int q_length) {
  const u32 visits = blocks_in(params, q_length) * params.group_size;
  return visits > params.part_visits ? min(2 * (visits / params.part_visits), (u32)params.splits) : 1;
}

DEVICE u32 parts_of(const Params &params, Block sequence) { return parts_of_sequence(params, sequence.q_length); }

// Any tile may be, so each has a number among them.
DEVICE u32 split_tiles_per_head(const Params &params) { return params.kv_length / BLOCK_N + params.batch; }
DEVICE u32 first_split_tile(Block sequence) { return (u32)sequence.kv_start / BLOCK_N + sequence.batch; }

DEVICE u32 split_number(const Params &params, Block sequence, u32 first_key) {
  return sequence.head * split_tiles_per_head(params) + first_split_tile(sequence) + first_key / BLOCK_N;
}

// Its first key is the block's row. Returns whether there is such a tile.
DEVICE bool find_split_tile(const Params &params, u32 number, Block &tile) {
  if (params.splits == 1 || number >= split_tiles_per_head(params) * params.kv_heads) return false;
  const u32 within = number % split_tiles_per_head(params);
  tile = last_sequence_where(params, [&](Block sequence) { return first_split_tile(sequence) <= within; });
  tile.head = number / split_tiles_per_head(params), tile.row = (within - first_split_tile(tile)) * BLOCK_N;
  return within - first_split_tile(tile) < tiles_holding(tile.kv_length) && parts_of(params, tile) > 1;
}
@else
// Those of the batch's last KV heads are.
DEVICE int split_head_number(const Params &params, Block sequence) {
  return (sequence.batch - params.batch) * params.kv_heads + sequence.head + params.split_heads;
}

DEVICE u32 parts_of(const Params &params, Block sequence) {
  return split_head_number(params, sequence) < 0 ? 1 : params.splits;
}

DEVICE u32 split_number(const Params &params, Block sequence, u32 first_key) {
  return split_head_number(params, sequence) * tiles_holding(params.kv_length) + first_key / BLOCK_N;
}

// Its first key is the block's row. Returns whether there is such a tile.
DEVICE bool find_split_tile(const Params &params, u32 number, Block &tile) {
  const u32 tiles = tiles_holding(params.kv_length);
  if (number >= params.split_heads * tiles) return false;
  const u32 head = params.batch * params.kv_heads - params.split_heads + number / tiles;
  tile = {int(head / params.kv_heads), int(head % params.kv_heads), int(number % tiles * BLOCK_N)};
  return true;
}
@end
