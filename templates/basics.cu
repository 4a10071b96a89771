constexpr Format FORMAT = ${key.dtype:upper()};
[[maybe_unused]] constexpr int HEAD_DIM = ${key.head_dim}, VALUE_DIM = ${key.value_dim};
[[maybe_unused]] constexpr float LOG2_E = 1.44269504f;

DEVICE float infinity() { return bits_to_float(0x7f800000); }
DEVICE float not_a_number() { return bits_to_float(0x7fffffff); }
DEVICE float from_half(u32 bits) { return unpack_pair<FORMAT>(bits, false); }
DEVICE int load_int(u64 array, i64 index) { return global_load_word(array + 4 * index); }
DEVICE float load_float(u64 array, i64 index) { return bits_to_float(global_load_word(array + 4 * index)); }
DEVICE void store_float(u64 array, i64 index, float value) {
  global_store_word(array + 4 * index, float_to_bits(value));
}

struct Four { float at[4]; };

// Indices into a Tensor, and coordinates for its tensor map.
struct Place { int batch, head, row; };

// A place, and how many rows of its sequence are left from there on.
struct Run : Place {
  int left;

  DEVICE Run down(int rows) const { return {{batch, head, row + rows}, left - rows}; }
};

DEVICE u64 row_address(const Tensor &tensor, Place place, int down) {
  return tensor.address + place.batch * tensor.batch_stride + place.head * tensor.head_stride +
         (place.row + down) * tensor.row_stride;
}

${include("work/mistakes.cu")}

// A small kernel's first call. It touches no global memory before.
DEVICE void await_predecessor(const Params &params) {
@if layout.overlap then
  let_next_kernel_start();
  await_previous_kernel();
@end
  if (thread_index() == 0) stamp_workspace(params);
}
