// ---- Sequences: a block's lengths, and where its rows lie in the tensors ----

constexpr int BLOCK_M = ${schedule.block_m};  // query rows in a block
constexpr int BLOCK_N = ${schedule.block_n};  // keys in a tile

// Query rows from `row` on, counted within their sequence.
struct Block {
@for _, group in ipairs(layout.block_groups) do
  int ${table.concat(group, ", ")};${group.comment and "  // " .. group.comment or ""}
@end

  DEVICE Block down(int rows) const {
    Block lower = *this;
    lower.row += rows;
    return lower;
  }
};

// One head's block of rows, or tile of keys.
struct HeadAndStart { u32 head, start; };

DEVICE Block warp_uniform(Block block) {
@for _, field in ipairs(layout.block_fields) do
  block.${field} = warp_uniform(block.${field});
@end
  return block;
}

DEVICE int first_column_of(Block block) {
  return ${layout.shares_columns and "block.column" or 0};
}

@if layout.packs_heads then
// A block's head is a KV head, and its rows go through that head's query heads, token by token.
DEVICE u32 rows_per_token(const Params &params) { return params.group_size; }
DEVICE int block_heads(const Params &params) { return params.kv_heads; }
DEVICE int kv_head_of(const Params &, int head) { return head; }
@else
DEVICE u32 rows_per_token(const Params &) { return 1; }
DEVICE int block_heads(const Params &params) { return params.heads; }
DEVICE int kv_head_of(const Params &params, int head) { return (u32)head / ((u32)params.heads / params.kv_heads); }
@end
DEVICE int token_of(const Params &params, int row) { return (u32)row / rows_per_token(params); }

// One row of a block, with its own query head, and its token as `row`.
DEVICE Block query_at(const Params &params, Block rows, int down) {
  rows.head = rows.head * rows_per_token(params) + u32(rows.row + down) % rows_per_token(params);
  rows.row = token_of(params, rows.row + down);
  return rows;
}

@local numbers = features:all("per_sequence")
// Token t has the position t + position among the keys.
struct Sequence {
  int q_length, kv_length, position;
@for _, number in ipairs(numbers) do
  int ${number.name};
@end
};

DEVICE Sequence sequence_of(const Params &params, Block block) {
@if key.has_own_lengths then
  const int q_length = ${key.ragged and "block" or "params"}.q_length, kv_length = block.kv_length;
  const int position = params.bottom_right ? kv_length - q_length : 0;
@else
  const int q_length = params.q_length, kv_length = params.kv_length, position = params.position;
@end
  Sequence sequence = {q_length, kv_length, position};
@for _, number in ipairs(numbers) do
  sequence.${number.name} = ${number.value};
@end
  return sequence;
}

DEVICE int row_count(const Params &params, Block block) {
  return sequence_of(params, block).q_length * rows_per_token(params);
}
DEVICE bool row_exists(const Params &params, Block block, int down) {
  return block.row + down < row_count(params, block);
}

// Rows past the end stand for the last one, where something must be read for them.
DEVICE Block nearest_query(const Params &params, Block rows, int down) {
  return query_at(params, rows, min(down, row_count(params, rows) - 1 - rows.row));
}

@if key.ragged then
DEVICE Run query_place(const Params &, Block block) {
  return {{0, block.head, block.q_start + block.row}, block.q_length - block.row};
}

DEVICE u64 first_lse(const Params &params, Block query) { return u64(query.head) * params.q_length + query.q_start; }
@else
DEVICE Run query_place(const Params &params, Block block) {
  return {{block.batch, block.head, block.row}, params.q_length - block.row};
}

DEVICE u64 first_lse(const Params &params, Block query) {
  return u64(query.batch * params.heads + query.head) * params.q_length;
}
@end

DEVICE u64 lse_index(const Params &params, Block rows, int down) {
@if layout.packs_heads then
  rows = query_at(params, rows, down), down = 0;
@end
  return first_lse(params, rows) + rows.row + down;
}

DEVICE u64 query_address(const Params &params, const Tensor &tensor, Block rows, int down) {
@if layout.packs_heads then
  rows = query_at(params, rows, down), down = 0;
@end
  return row_address(tensor, query_place(params, rows), down);
}

DEVICE u32 blocks_in(const Params &params, u32 tokens) {
  return (tokens * rows_per_token(params) + BLOCK_M - 1) / BLOCK_M;
}
DEVICE int tiles_holding(u32 keys) { return (keys + BLOCK_N - 1) / BLOCK_N; }
