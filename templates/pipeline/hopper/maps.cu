@if key.has_own_lengths then
${include("pipeline/hopper/clipping.cu")}

@end
@for _, name in ipairs(layout.mapped) do
@  local of_keys, strips = name == "k" or name == "v", name == "d_out" and "out" or name
@  local steps = key.cache and of_keys and ("params.%s_entry_steps, params.%s_row_steps"):format(name, name)
@  if steps or key.ragged then
DEVICE ClippedMap ${name}_map(const Params &params) {
  return {params.${name}_map, params.${strips}_strips, ${steps or "0, 1"}};
}
@  else
DEVICE const TensorMap &${name}_map(const Params &params) { return params.${name}_map; }
@  end
@end

// Brings a box of `size` rows as far as L2.
DEVICE void prefetch_box(const TensorMap &map, Run from, int, int column) {
  tma_prefetch(map, column, from.row, from.head, from.batch);
}
@if key.ragged then
DEVICE void prefetch_box(ClippedMap map, Run from, int size, int column) {
  prefetch_box(map.boxes, {map.corner(from, min(from.left, size), size)}, size, column);
}
@end
