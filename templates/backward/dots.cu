// ---- Dots: products of rows that lie in global memory, for the kernel before ----

${include("pipeline/ampere/multiply.cu")}

// This lane's two rows of 16, with zeros where they do not exist.
struct RowPair {
  u64 address[2];
  bool exists[2];

  // A lane's eight neighbours, of the 32 columns from `first_column` on.
  static DEVICE int lane_column(int first_column) { return first_column + 8 * (lane_index() % 4); }
  template <int COLUMNS> DEVICE bool has(int first_column, int half) const {
    return exists[half] && lane_column(first_column) < COLUMNS;
  }
  template <int COLUMNS> DEVICE Words load(int first_column, int half) const {
    return has<COLUMNS>(first_column, half) ? global_load(address[half] + 2 * lane_column(first_column)) : Words{};
  }
};

DEVICE RowPair rows_from(const Tensor &tensor, Place place, int rows_left) {
  return {{row_address(tensor, place, Mma::lane_row(0)), row_address(tensor, place, Mma::lane_row(1))},
          {Mma::lane_row(0) < rows_left, Mma::lane_row(1) < rows_left}};
}

// The A operands of those 32 columns. Each quad transposes the pairs that it has loaded.
struct RowOperands {
  Words steps[2];

  DEVICE void take(int half, Words pairs) {
    UNROLL for (int lanes = 1; lanes <= 2; lanes++)
      UNROLL for (int j = 0; j < 4; j++) {
        if (j & lanes) continue;
        const bool upper = lane_index() & lanes;
        const u32 traded = float_to_bits(shuffle_xor(bits_to_float(upper ? pairs.at[j] : pairs.at[j + lanes]), lanes));
        pairs.at[j] = upper ? traded : pairs.at[j];
        pairs.at[j + lanes] = upper ? pairs.at[j + lanes] : traded;
      }
    UNROLL for (int j = 0; j < 4; j++) steps[j / 2].at[half + j % 2 * 2] = pairs.at[j];
  }
};

using Dots = Fragment<16, Mma>;

// a b^T, added up as the main kernel does it. Where a row attends to one key alone, dP and delta then cancel exactly.
// `refine` may change a lane's pairs of a, given those of b. Its branch also keeps ptxas from delaying the loads.
template <int COLUMNS, class Refine> DEVICE Dots dot_rows(RowPair a, RowPair b, bool refines, Refine refine) {
  constexpr int AT_ONCE = 128;  // columns whose loads are under way together
  Dots dots = {};
  UNROLL for (int first = 0; first < COLUMNS; first += AT_ONCE) {
    Words of_a[AT_ONCE / 32][2], of_b[AT_ONCE / 32][2];
    UNROLL for (int i = 0; i < AT_ONCE / 32 && first + 32 * i < COLUMNS; i++)
      UNROLL for (int half = 0; half < 2; half++)
        of_a[i][half] = a.load<COLUMNS>(first + 32 * i, half), of_b[i][half] = b.load<COLUMNS>(first + 32 * i, half);
    if (refines)
      UNROLL for (int i = 0; i < AT_ONCE / 32 && first + 32 * i < COLUMNS; i++)
        UNROLL for (int half = 0; half < 2; half++)
          of_a[i][half] = refine(first + 32 * i, half, of_a[i][half], of_b[i][half]);
    UNROLL for (int i = 0, column = first; i < AT_ONCE / 32 && column < COLUMNS; i++, column += 32) {
      RowOperands left, right;
      UNROLL for (int half = 0; half < 2; half++) left.take(half, of_a[i][half]), right.take(half, of_b[i][half]);
      UNROLL for (int step = 0; step < 2 && column + 16 * step < COLUMNS; step++)
        UNROLL for (int half = 0; half < 2; half++)
          multiply(dots.at + 4 * half, left.steps[step].at, right.steps[step].at[half], right.steps[step].at[half + 2]);
    }
  }
  return dots;
}

template <int COLUMNS> DEVICE Dots dot_rows(RowPair a, RowPair b) {
  return dot_rows<COLUMNS>(a, b, false, [](int, int, Words of_a, Words) { return of_a; });
}

// Eight columns of the output, without the weights' gain, as rounded values and what remains of them. The rest's
// product with dO is added to `rest`.
DEVICE Words split_output(const Params &params, Words pairs, u64 residuals, Words d_out, float &rest) {
  constexpr bool HAS_GAIN = ${features.have.weight_gain};
  const float loss = weight_gain(params) == 0.f ? 0.f : 1 / weight_gain(params);
  UNROLL for (int j = 0; j < 4; j++) {
    float exact[2];
    UNROLL for (int i = 0; i < 2; i++)
      exact[i] = with_residual(unpack_pair<FORMAT>(pairs.at[j], i), residuals >> j / 2 * 32, j % 2 * 2 + i) * loss;
    if (HAS_GAIN) pairs.at[j] = pack_pair<FORMAT>(exact[0], exact[1]);
    UNROLL for (int i = 0; i < 2; i++) {
      const float left = exact[i] - unpack_pair<FORMAT>(pairs.at[j], i);
      // Less than a residual can tell counts as nothing, so that a row with one key gives exactly that key's value.
      if (!HAS_GAIN || fabsf(left) > fabsf(exact[i]) * (0x1.2p-24f * (1 << RESIDUAL_SHIFT)))
        rest = fmaf(left, unpack_pair<FORMAT>(d_out.at[j], i), rest);
    }
  }
  return pairs;
}

// rowsum(dO x O), in the lanes that hold the diagonal of dO O^T.
DEVICE PerRow dot_outputs(const Params &params, Place place, int rows_left) {
  const RowPair out = rows_from(params.out, place, rows_left);
  u64 residuals[(VALUE_DIM + 31) / 32][2];
  UNROLL for (int column = 0; column < VALUE_DIM; column += 32)
    UNROLL for (int half = 0; half < 2; half++) {
      const u64 from = residual_address(params, place, Mma::lane_row(half)) + out.lane_column(column);
      const bool exists = params.out_residual && out.has<VALUE_DIM>(column, half);
      residuals[column / 32][half] = exists ? global_load_eight(from) : 0;
    }
  PerRow rest = {};
  const auto split = [&](int column, int half, Words pairs, Words d_out) {
    return split_output(params, pairs, residuals[column / 32][half], d_out, rest.at[half]);
  };
  const Dots dots = dot_rows<VALUE_DIM>(out, rows_from(params.d_out, place, rows_left),
                                        ${features.have.weight_gain} || params.out_residual, split);
  return per_row([&](int half) {
    const float dot = Mma::lane_row(0) % 2 ? dots.at[6 * half + 1] : dots.at[6 * half];
    return (dot + Mma::row_sum(rest.at[half])) * weight_gain(params);
  });
}
