// ---- Sequences: a block's lengths, and where its rows lie in the tensors ----

// Query rows from `row` on, counted within their sequence.
struct Block {
  int batch, head, row;
@if key.ragged then
  int q_start, q_length, kv_start, kv_length;
@end

  DEVICE Block down(int rows) const {
    Block lower = *this;
    lower.row += rows;
    return lower;
  }
};

DEVICE Block warp_uniform(Block block) {
@if key.ragged then
  return {warp_uniform(block.batch), warp_uniform(block.head), warp_uniform(block.row), warp_uniform(block.q_start),
          warp_uniform(block.q_length), warp_uniform(block.kv_start), warp_uniform(block.kv_length)};
@else
  return {warp_uniform(block.batch), warp_uniform(block.head), warp_uniform(block.row)};
@end
}

// Indices into a Tensor, and coordinates for its tensor map.
struct Place { int batch, head, row; };

DEVICE int kv_head_of(const Params &params, int head) { return (u32)head / ((u32)params.heads / params.kv_heads); }

DEVICE u64 row_address(const Tensor &tensor, Place place, int down) {
  return tensor.address + place.batch * tensor.batch_stride + place.head * tensor.head_stride +
         (place.row + down) * tensor.row_stride;
}

// Row r has the position r + position among the keys, and may see those from r + lower_diagonal to r + diagonal.
struct Sequence { int q_length, kv_length, position, diagonal, lower_diagonal; };

@if key.ragged then
DEVICE Sequence sequence_of(const Params &params, Block block) {
  const int position = params.bottom_right ? block.kv_length - block.q_length : 0;
  return {block.q_length, block.kv_length, position, position + min(params.window_right, block.kv_length - position),
          position - min(params.window_left, block.q_length + position)};
}

// Batch entry e of a ragged tensor is the `total` rows that end before row e. Addressed so, a sequence ends where
// its batch entry does, and TMA clips it there.
DEVICE Place query_place(const Params &params, Block block) {
  return {block.q_start + block.q_length, block.head, params.q_length - block.q_length + block.row};
}

DEVICE Place key_place(const Params &params, Block block, int kv_head, int key) {
  return {block.kv_start + block.kv_length, kv_head, params.kv_length - block.kv_length + key};
}

DEVICE u64 lse_index(const Params &params, Block block) { return u64(block.head) * params.q_length + block.q_start; }
@else
DEVICE Sequence sequence_of(const Params &params, Block) {
  return {params.q_length, params.kv_length, params.position, params.diagonal, params.lower_diagonal};
}

DEVICE Place query_place(const Params &, Block block) { return {block.batch, block.head, block.row}; }
DEVICE Place key_place(const Params &, Block block, int kv_head, int key) { return {block.batch, kv_head, key}; }

DEVICE u64 lse_index(const Params &params, Block block) {
  return u64(block.batch * params.heads + block.head) * params.q_length;
}
@end

DEVICE bool row_exists(const Params &params, Block block, int down) {
  return block.row + down < sequence_of(params, block).q_length;
}
