@local held = layout.q_register_steps
// ---- Products: S = Q K^T and O += P V, issued to the tensor cores ----

${include("pipeline/hopper/operands.cu")}

struct Query {
  static constexpr bool IS_HELD = ${held == layout.q_steps};  // wholly, so that its buffer is soon free
@if held > 0 then
  u32 held[${4 * held}];  // the first ${schedule.q_registers} columns
@end

  DEVICE void take(const QRing &q, int warp_row) {
    q.await_full();
@if held > 0 then
    UNROLL for (int step = 0; step < ${held}; step++) {
      const u32 chunk = q.tile() + step / 4 * QRing::CHUNK_GAP + (u32)warp_row % Q_ROWS * 128;
      const Words words = load_matrices(chunk + swizzled(lane_index() % 16, step % 4 * 2 + lane_index() / 16));
      UNROLL for (int i = 0; i < 4; i++) held[4 * step + i] = words.at[i];
    }
@end
  }

  DEVICE void issue_scores(Scores &scores, const QRing &q, const KRing &k, int group) const {
@if held < layout.q_steps then
    const Operand rows = Operand::at(q.tile() + (Q_RINGS == 1 ? group * 64 * 128 : 0));
@end
    const Operand keys = Operand::at(k.tile());
    wgmma_fence();
@local function qk(a, fresh)
@  return ptx:wgmma({ format = layout.operand_format, columns = schedule.block_n, a = a, b = "K_MAJOR", fresh = fresh })
@end
@if held > 0 then
    ${qk("registers", true)}(scores.at, held, keys.descriptor());
@else
    ${qk("shared", true)}(scores.at, rows.descriptor(), keys.descriptor());
@end
@if held > 1 then
    UNROLL for (int step = 1; step < ${held}; step++)
      ${qk("registers")}(scores.at, held + 4 * step, keys.descriptor(step_offset<KRing>(step)), true);
@end
@if math.max(held, 1) < layout.q_steps then
    UNROLL for (int step = ${math.max(held, 1)}; step < ${layout.q_steps}; step++)
      ${qk("shared")}(scores.at, rows.descriptor(step_offset<QRing>(step)),
          keys.descriptor(step_offset<KRing>(step)), true);
@end
    wgmma_commit();
  }
};

DEVICE void issue_output(Output &output, const Weights &weights, const VRing &v, bool accumulate) {
  wgmma_fence();
@for _, product in ipairs(layout.products) do
@  local operand
@  if key.e4m3 then
@    local chunk = ("v.tile() + %d * VRing::CHUNK_GAP"):format(product.first // 128)
@    operand = ("Operand::at(%s).descriptor(32 * step)"):format(product.reads == "ones" and "ones_block()" or chunk)
@    if product.reads == "values then ones" then
  // Ones follow V's last column, so the row sum comes with the product.
@    end
@  elseif product.reads == "values" then
@    operand = "values.descriptor(step * STEP_BYTES)"
@    if layout.interleaved then
  // The chunk after V's last holds ones, so the row sum comes with the product.
@    end
  const Operand values = Operand::at(v.tile(), VRing::CHUNK_GAP);
@  elseif product.reads == "ones" then
@    operand = "Operand::at(ones_block()).descriptor()"
  // The row sum, as a product with ones.
@  else
@    operand = "widened.descriptor(step * STEP_BYTES, -step * STEP_BYTES)"
  // The gap after V's last chunk leads to the ones, so the row sum comes with the product.
  const u32 last_chunk = v.tile() + ${product.first // 64} * VRing::CHUNK_GAP;
  const Operand widened = Operand::at(last_chunk, ones_block() - last_chunk);
@  end
  UNROLL for (int step = 0; step < Weights::SIZE / 4; step++)
@  local major = key.e4m3 and "K_MAJOR" or "N_MAJOR"
    ${ptx:wgmma({ format = layout.operand_format, columns = product.columns, a = "registers", b = major })}(
        output.at + ${product.first // 2}, weights.at + 4 * step, ${operand}, accumulate || step > 0);
@end
}
