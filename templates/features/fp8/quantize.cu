// ---- Quantize: a CTA turns 128 rows of one head of q, k or v into e4m3, with a power of two for their descale ----

${include("pipeline/ampere/multiply.cu")}

// q and k are first multiplied by random signs and by Hadamard matrices of this size. That spreads an outlier over many
// columns, and changes q k^T only by this factor.
constexpr int HADAMARD = HEAD_DIM & -HEAD_DIM;

// A warp's 16 rows. A lane has runs of neighbouring columns. Which of an MMA's columns they stand for does not matter,
// since q and k agree on it.
template <int COLUMNS> struct Rows {
  static constexpr int STEPS = COLUMNS / 16, RUN = STEPS % 4 == 0 ? 4 : 1;  // steps, of four columns for each lane
  u32 pairs[2][2 * STEPS];
  float values[2][4 * STEPS];

  static DEVICE int column_at(int step) { return 16 * step + lane_index() % 4 * 4 * RUN; }

  DEVICE void load(u64 row, int half) {
    UNROLL for (int i = 0; i < 2 * STEPS; i += RUN) {
      const u64 from = row + 2 * column_at(i / (2 * RUN) * RUN) + i % (2 * RUN) * 4;
      Words words;
      if (RUN == 4) words = global_load(from);
      else words.at[0] = global_load_word(from);
      UNROLL for (int j = 0; j < RUN; j++) pairs[half][i + j] = words.at[j];
    }
  }

  // Halved, so that it cannot overflow.
  DEVICE void subtract_and_halve(const Rows &center) {
    UNROLL for (auto &row : pairs)
      UNROLL for (int i = 0; i < 2 * STEPS; i++) {
        const auto column = [&](bool upper) {
          return fmaf(unpack_pair<FORMAT>(row[i], upper), 0.5f, -0.5f * unpack_pair<FORMAT>(center.pairs[0][i], upper));
        };
        row[i] = pack_pair<FORMAT>(column(false), column(true));
      }
  }

  DEVICE float dot(int half, const Rows &center) const {
    float sum = 0.f;
    UNROLL for (int i = 0; i < 4 * STEPS; i++)
      sum += unpack_pair<FORMAT>(pairs[half][i / 2], i % 2) * unpack_pair<FORMAT>(center.pairs[0][i / 2], i % 2);
    sum += shuffle_xor(sum, 1);
    return sum + shuffle_xor(sum, 2);
  }

  DEVICE void keep() {
    UNROLL for (int half = 0; half < 2; half++)
      UNROLL for (int i = 0; i < 4 * STEPS; i++) values[half][i] = unpack_pair<FORMAT>(pairs[half][i / 2], i % 2);
  }

  // An MMA mixes each 16 columns, and butterflies do the rest.
  DEVICE void rotate() {
    constexpr u32 SIGNS = 0x80008000;
    const u32 common = Mma::lane_column() & Mma::lane_row(0), odd = (common >> 1 ^ common >> 2) & 1;
    const u32 matrix = pack_pair<FORMAT>(1.f, Mma::lane_row(0) % 2 ? -1.f : 1.f) ^ odd * SIGNS;
    UNROLL for (int step = 0; step < STEPS; step++) {
      u32 a[4];
      UNROLL for (int i = 0; i < 4; i++) {
        const u32 seed = (8 * step + i / 2 * 4 + lane_index() % 4 + 1) * 0x9e3779b1;
        a[i] = pairs[i % 2][2 * step + i / 2] ^ (seed ^ seed >> 15) * 0x85ebca6b & SIGNS;
      }
      Fragment<16, Mma> mixed = {};
      multiply(mixed.at, a, matrix, matrix), multiply(mixed.at + 4, a, matrix, matrix ^ SIGNS);
      UNROLL for (int i = 0; i < 8; i++) values[Mma::row_of(i)][4 * step + i / 4 * 2 + i % 2] = mixed.at[i];
    }
    UNROLL for (int gap = 4; gap < HADAMARD / 4; gap *= 2)
      UNROLL for (auto &row : values)
        UNROLL for (int i = 0; i < 4 * STEPS; i++) {
          if (i & gap) continue;
          const float first = row[i], second = row[i + gap];
          row[i] = first + second, row[i + gap] = first - second;
        }
  }

  DEVICE float largest() const {
    float found = 0.f;
    UNROLL for (const auto &row : values) UNROLL for (float value : row) found = fmaxf(found, fabsf(value));
    return found;
  }

  DEVICE void store(u64 row, bool exists, int half, float scale) {
    UNROLL for (float &value : values[half]) value *= scale;
    UNROLL for (int step = 0; step < STEPS; step += RUN) {
      Words words;
      UNROLL for (int j = 0; j < RUN; j++) words.at[j] = narrow(values[half] + 4 * (step + j));
      if (RUN == 4) global_store_if(exists, row + column_at(step), words);
      else if (exists) global_store_word(row + column_at(step), words.at[0]);
    }
  }
};

constexpr int QUANTIZER_WARPS = DESCALE_ROWS / 16;

${include("tile/cta_max.cu")}

struct Source { int batch, head, start, row, length; };

enum Role { QUERIES, KEYS, VALUES };

template <int COLUMNS, Role ROLE>
DEVICE void quantize(const Params &params, const Tensor &from, const Tensor &to, const Tensor &descales,
                     Source source) {
  if (source.row >= source.length) return;
  const Place place = {${key.ragged and 0 or "source.batch"}, source.head, source.start + source.row};
  const int first = thread_index() / 32 * 16, left = source.length - source.row - first;
  Rows<COLUMNS> rows, center;
  UNROLL for (int half = 0; half < 2; half++)
    rows.load(row_address(from, place, first + min(Mma::lane_row(half), left - 1)), half);  // or the last again
  if (ROLE != VALUES)
    center.load(center_of(params, source.batch, ROLE == KEYS ? source.head : source.head / params.group_size), 0);
  if (ROLE == KEYS) rows.subtract_and_halve(center);
  UNROLL for (int half = 0; ROLE == QUERIES && half < 2; half++) {
    const u64 head = place.batch * params.heads + place.head, row = place.row + first + Mma::lane_row(half);
@-- offsets.cu adds it to the scores as it is, or to the LSE, scaled.
@local scale = features.have.derivative and "1.f" or features.have.adds and "params.bias_gain" or "params.scale"
    const float offset = rows.dot(half, center) * ${scale};
    if (Mma::lane_column() == 0 && Mma::lane_row(half) < left)
      store_float(params.score_offsets, head * params.q_length + row, offset);
  }
  if constexpr (ROLE == VALUES) rows.keep();
  else rows.rotate();
  constexpr float GAIN = ROLE == QUERIES ? 1.f / HADAMARD : ROLE == KEYS ? 2.f : 1.f;  // goes into the descale
  const float least = fmaxf(cta_max<QUANTIZER_WARPS>(rows.largest()) / 448, 0x1p-50f);
  const float descale = bits_to_float(float_to_bits(least) + 0x7fffff & 0x7f800000);
  UNROLL for (int half = 0; half < 2; half++)
    rows.store(row_address(to, place, first + Mma::lane_row(half)), Mma::lane_row(half) < left, half, 1 / descale);
  if (thread_index() == 0)
    store_float(descale_address(descales, source.batch, source.head, source.start, source.row), 0, descale * GAIN);
}

@if key.ragged then
DEVICE u32 descales_per_head(const Params &params, u32 total) { return total / DESCALE_ROWS + params.batch; }

DEVICE Source find_source(const Params &params, bool of_queries, u32 index, u32 heads) {
  const u64 offsets = of_queries ? params.q_offsets : params.kv_offsets;
  const u32 block = index / heads;
  u32 batch = 0;
  ROLLED for (u32 count = sequence_count(params), half; (half = count / 2) > 0; count -= half)
    if (max(load_int(offsets, batch + half), 0) / DESCALE_ROWS + batch + half <= block) batch += half;
  const Span found = of_queries ? spans_of(params, batch).queries : spans_of(params, batch).keys;
  const u32 within = min(block - batch - found.start / DESCALE_ROWS, found.length / DESCALE_ROWS + 1);
  return {int(batch), int(index % heads), found.start, int(within * DESCALE_ROWS), found.length};
}
@else
DEVICE u32 descales_in(u32 length) { return (length + DESCALE_ROWS - 1) / DESCALE_ROWS; }
DEVICE u32 descales_per_head(const Params &params, u32 length) { return descales_in(length) * params.batch; }

DEVICE Source find_source(const Params &params, bool of_queries, u32 index, u32 heads) {
  const int length = of_queries ? params.q_length : params.kv_length;
  const u32 block = index / heads;
  const u32 count = descales_in(length);
  return {int(block / count), int(index % heads), 0, int(block % count * DESCALE_ROWS), length};
}
@end

@local resident = math.max(key.head_dim, key.value_dim) > 128 and 1 or 2
KERNEL(32 * QUANTIZER_WARPS, ${resident}) void flasht_quantize(ARGUMENT(Params) params) {
  await_predecessor(params);
  if (params.batch == 0) return;
  const u32 queries = descales_per_head(params, params.q_length) * params.heads;
  if (cta_index() < queries) {
    quantize<HEAD_DIM, QUERIES>(params, params.unquantized_q, params.q, params.q_descale,
                                find_source(params, true, cta_index(), params.heads));
    return;
  }
  const Source keys = find_source(params, false, (cta_index() - queries) / 2, params.kv_heads);
  if ((cta_index() - queries) % 2 == 0)
    quantize<HEAD_DIM, KEYS>(params, params.unquantized_k, params.k, params.k_descale, keys);
  else quantize<VALUE_DIM, VALUES>(params, params.unquantized_v, params.v, params.v_descale, keys);
}
