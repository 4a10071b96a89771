@local function wgmma(columns, a, b, fresh)
@  return ptx:wgmma({ format = key.dtype, columns = columns, a = a, b = b, fresh = fresh })
@end
// ---- Products ----

${include("pipeline/hopper/operands.cu")}

// A warpgroup's 64 rows of K or V, with the first HELD columns in registers.
template <class Tiles, int COLUMNS, int HELD = 0> struct Keys : Tiles {
  Words held[HELD / 16 + 1];

  DEVICE void take(int warp_key) {
    this->await_full();
    UNROLL for (int step = 0; step < HELD / 16; step++) {
      const u32 chunk = this->tile() + step / 4 * Tiles::CHUNK_GAP + warp_key * 128;
      held[step] = load_matrices(chunk + swizzled(lane_index() % 16, step % 4 * 2 + lane_index() / 16));
    }
  }

  // Times the block's rows of Q or dO.
  template <class Rows> DEVICE void issue(Scores &product, int warp_key, const Rows &rows) const {
    const Operand a = Operand::at(this->tile() + warp_key / 64 * 64 * 128), b = Operand::at(rows.tile());
    wgmma_fence();
@local rows = schedule.block_m
    if (HELD > 0) ${wgmma(rows, "registers", "K_MAJOR", true)}(product.at, held[0].at, b.descriptor());
    else ${wgmma(rows, "shared", "K_MAJOR", true)}(product.at, a.descriptor(), b.descriptor());
    UNROLL for (int step = 1; step < (COLUMNS + 15) / 16; step++) {
      const u64 right = b.descriptor(step_offset<Rows>(step));
      if (step < HELD / 16) ${wgmma(rows, "registers", "K_MAJOR")}(product.at, held[step].at, right, true);
      else ${wgmma(rows, "shared", "K_MAJOR")}(product.at, a.descriptor(step_offset<Tiles>(step)), right, true);
    }
    wgmma_commit();
  }
};

// In parts of 128 columns: ptxas fits each instruction into the registers that a thread has at launch.
@for _, columns in ipairs({ key.head_dim, key.value_dim }) do
@  wgmma(math.min(columns, 128), "registers", "N_MAJOR")
@  wgmma((columns - 1) % 128 + 1, "registers", "N_MAJOR")
@end
template <int COLUMNS, class Rows> DEVICE void issue_sum(Fragment<COLUMNS> &sum, const Operands &a, const Rows &rows) {
  const Operand b = Operand::at(rows.tile(), Rows::CHUNK_GAP);
  wgmma_fence();
  UNROLL for (int step = 0; step < BLOCK_M / 16; step++) {
    const u32 *left = a.at + 4 * step;
    wgmma<FORMAT, (COLUMNS < 128 ? COLUMNS : 128), N_MAJOR>(sum.at, left, b.descriptor(step * STEP_BYTES), true);
    if constexpr (COLUMNS > 128)
      wgmma<FORMAT, COLUMNS - 128, N_MAJOR>(
          sum.at + 64, left, b.descriptor(step * STEP_BYTES + 2 * Rows::CHUNK_GAP), true);
  }
  wgmma_commit();
}

// dS K, for 64 rows and one chunk of columns.
DEVICE void issue_piece(Piece &piece, u32 gradients, u32 keys) {
  const Operand a = Operand::at(gradients), b = Operand::at(keys);
  wgmma_fence();
  ${wgmma(layout.piece_columns, "transposed", "N_MAJOR", true)}(piece.at, MMajor{a.descriptor()}, b.descriptor());
  UNROLL for (int step = 1; step < BLOCK_N / 16; step++)
    ${wgmma(layout.piece_columns, "transposed", "N_MAJOR")}(
        piece.at, MMajor{a.descriptor(step * STEP_BYTES)}, b.descriptor(step * STEP_BYTES), true);
  wgmma_commit();
}
