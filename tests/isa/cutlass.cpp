// Compares our descriptors, and the emulator's layouts, with what CUTLASS's headers compute on the host.
#include <cstdio>
#include <cute/atom/copy_traits_sm100.hpp>
#include <cute/atom/mma_traits_sm100.hpp>
#include <cute/tensor.hpp>

#include "tests/emulator/primitives.h"

namespace ours {
#include "products.hpp"  // cut from a generated kernel
}

using namespace cute;
using UMMA::Major;

static int compared, differing;

static void expect(const char *what, uint64_t found, uint64_t wanted) {
  compared++;
  if (found != wanted && differing++ < 20) printf("DIFFERENT %s: %#lx, and not %#lx\n", what, found, wanted);
}

constexpr ours::Major our(Major major) { return major == Major::K ? ours::K_MAJOR : ours::N_MAJOR; }

template <class T, int M, int N, Major A, Major B>
void compare_instruction(ours::Format format) {
  expect("instruction", ours::instruction_for(format, M, N, our(A), our(B)),
         UMMA::make_instr_desc<T, T, float, M, N, A, B>().desc_);
}

template <class T>
void compare_instructions(ours::Format format) {
  compare_instruction<T, 128, 128, Major::K, Major::K>(format);
  compare_instruction<T, 128, 16, Major::K, Major::K>(format);
  compare_instruction<T, 128, 80, Major::K, Major::MN>(format);
  compare_instruction<T, 128, 256, Major::K, Major::MN>(format);
  compare_instruction<T, 64, 128, Major::MN, Major::MN>(format);
}

// A tile of 128 rows of 256 bytes, as TMA leaves it: two chunks, one after the other.
struct Tiles {
  static constexpr uint32_t CHUNK_GAP = 128 * 128;
};

template <Major MAJOR, class T, class Layout, class Ours>
void compare_steps(Layout layout, Ours operand) {
  constexpr int DEPTH = 32 / sizeof(T);
  alignas(1024) static T memory[cosize(Layout{})];
  const auto tile = make_tensor(make_smem_ptr(memory), layout);
  for (int step = 0; step < size<1>(tile) / DEPTH; step++) {
    const auto slice = local_tile(tile, make_shape(size<0>(tile), Int<DEPTH>{}), make_coord(0, step));
    const auto bytes_before = [&](int row, int k) { return uint32_t(&slice(row, k) - memory) * sizeof(T); };
    const uint64_t wanted = UMMA::make_umma_desc<MAJOR>(slice).desc_ >> 14 << 14 | bytes_before(0, 0) / 16;
    if constexpr (!std::is_null_pointer_v<Ours>) expect("descriptor", operand.at(step), wanted);
    for (int row = 0; row < size<0>(tile); row++)
      for (int k = 0; k < DEPTH; k++)
        expect("element", emu_operand_address(wanted, MAJOR == Major::K, sizeof(T), row, k), bytes_before(row, k));
  }
}

template <class T>
void compare_operands() {
  using Columns = Int<256 / sizeof(T)>;
  const auto by_rows = [](auto atom) { return tile_to_shape(atom, Shape<_128, Columns>{}); };
  const auto transposed = [](auto atom) { return tile_to_shape(atom, Shape<Columns, _128>{}, Step<_2, _1>{}); };
  compare_steps<Major::K, T>(by_rows(UMMA::Layout_K_SW128_Atom<T>{}), ours::KMajor<Tiles>{0});
  compare_steps<Major::MN, T>(transposed(UMMA::Layout_MN_SW128_Atom<T>{}), ours::Transposed{0, Tiles::CHUNK_GAP});
  compare_steps<Major::K, T>(by_rows(UMMA::Layout_K_SW64_Atom<T>{}), nullptr);
  compare_steps<Major::MN, T>(transposed(UMMA::Layout_MN_SW32_Atom<T>{}), nullptr);
}

template <class Traits, class Registers>
void compare_move(emu_tensor_shape shape, Registers registers) {
  for (int lane = 0; lane < 32; lane++)
    for (int i = 0; i < size<1>(registers) / 32; i++)
      expect("cell", emu_tensor_cell(shape, 0, lane, i), typename Traits::ValID{}(registers(lane, 32 * i)) / 32);
}

template <class Load, class Store>
void compare_moves(emu_tensor_shape shape) {
  compare_move<Copy_Traits<Load>>(shape, typename Copy_Traits<Load>::DstLayout{});
  compare_move<Copy_Traits<Store>>(shape, typename Copy_Traits<Store>::SrcLayout{});
}

int main() {
  compare_instructions<half_t>(ours::FP16);
  compare_instructions<bfloat16_t>(ours::BF16);
  compare_instructions<float_e4m3_t>(ours::E4M3);
  compare_operands<std::conditional_t<ours::OPERAND_FORMAT == ours::E4M3, uint8_t, uint16_t>>();
  compare_moves<SM100_TMEM_LOAD_32dp32b32x, SM100_TMEM_STORE_32dp32b32x>(EMU_32X32B);
  compare_moves<SM100_TMEM_LOAD_16dp256b8x, SM100_TMEM_STORE_16dp256b8x>(EMU_16X256B);
  compare_moves<SM100_TMEM_LOAD_16dp128b16x, SM100_TMEM_STORE_16dp128b16x>(EMU_16X128B);
  printf("%d compared, %d differ\n", compared, differing);
  return differing > 0;
}
