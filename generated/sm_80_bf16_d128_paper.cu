// FlashT attention, forward: bf16, head dimension 128, value dimension 128.
// Generated; edit the templates instead. Compile as C++17 for sm_80.
// family=ampere block_m=128 block_n=48 warp_rows=32 ctas=2 stages=2
// q_registers=0 max=surrogate row_sum=tf32 exp2_poly=0 tensor_share=2 split=horizontal
// mma_k=16 copies=async l2_mib=16 decode=off

using u32 = unsigned;
using u64 = unsigned long long;
using i64 = long long;

struct alignas(128) TensorMap { u64 opaque[16]; };
struct StripMaps { TensorMap eight_rows, one_row; };
struct Tensor { u64 address; i64 batch_stride, row_stride, head_stride; };  // strides in bytes
struct Addresses { u64 at[16]; };
struct Words { u32 at[4]; };
enum Format { FP16, BF16, E4M3 };
enum Major { K_MAJOR, N_MAJOR };  // which way an MMA's B operand is contiguous
struct MMajor { u64 descriptor; };  // an A operand whose rows are contiguous

struct Params {
  TensorMap q_map;
  TensorMap k_map;
  TensorMap v_map;
  TensorMap out_map;
  Tensor q;
  Tensor k;
  Tensor v;
  Tensor out;
  u64 lse;  // float [batch, heads, q_length], or 0
  u64 workspace;
  int batch;
  int heads;
  int kv_heads;
  int q_length;
  int kv_length;
  int diagonal;  // a causal mask keeps key <= row + diagonal
  float scale;  // on the scores that reach the softmax
  float scale_log2;  // |scale| x log2(e), never 0 or infinite
  int position;  // row + position is a row's own place among the keys
  int lower_diagonal;  // a window keeps key >= row + lower_diagonal
  int chunk;
  float softcap_gain;  // on a score, before tanh
  float bias_gain;  // on a score, before ALiBi or a bias
  u64 alibi_slopes;  // float [batch, heads]
  i64 alibi_batch_stride;  // in floats
  u64 sinks;  // float [heads]
  u64 q_offsets;  // for a ragged batch, whose q_length and kv_length are totals: int [batch + 1]
  u64 kv_offsets;
  u64 q_used;  // int [batch], or 0
  u64 kv_used;
  int window_left;  // these three stand in for position and the diagonals there
  int window_right;
  int bottom_right;
  int group_size;  // heads / kv_heads
  int splits;  // of the keys, or the parts of a merge
  int dropout_threshold;  // a weight is kept if its 16 random bits are at least this
  float dropout_gain;
  u64 dropout_seed;  // the number itself
  u64 dropout_offset;
  u64 dropout_seed_address;  // or 0; takes the seed's place
  u64 dropout_offset_address;  // or 0; adds to the offset
  u64 partial_out;  // float [rows as in lse, splits, value_dim]
  u64 partial_lse;  // float [rows as in lse, splits, 2]: a top score, and log2 of the sum
  Tensor bias;  // its columns are keys, as are the masks'
  Tensor mask;
  Tensor block_mask;
  int block_mask_rows;  // that one element covers
  int block_mask_keys;
  int longest_q;  // the rows and keys that those three cover
  int longest_kv;
  u64 tile_lists;  // int [list_batch, list_heads, blocks, 2 + tiles]
  int list_batch;  // 1 where all share a list
  int list_heads;
  u64 cache_lengths;  // int [batch], or 0; for a cache, kv_length is the capacity
  u64 cache_rows;  // int [batch], or 0
  u64 cache_leftpad;  // int [batch], or 0
  u64 page_table;
  i64 page_table_stride;  // in ints
  int page_size;
  int cache_entries;  // the size of K's and V's batch axis
  int piece_rows;  // the box of a cache's tensor maps, which never straddles a page
  int k_entry_steps;  // K's batch stride, in steps of its map's last axis
  int k_row_steps;
  int v_entry_steps;
  int v_row_steps;
  int new_length;  // rows of new_k, which kv_offsets divides if it is set
  Tensor new_k;
  Tensor new_v;
  Tensor unrotated_q;  // q is then its turned copy
  u64 rotary_cos;
  u64 rotary_sin;
  u64 rotary_lengths;  // int [batch]: the first new key's position
  int rotary_dim;  // or 0
  int rotary_length;
  int rotary_interleaved;
  int rotary_is_float;
  Addresses merged_outs;
  Addresses merged_lses;
  Tensor d_out;
  Tensor d_q;
  Tensor d_k;
  Tensor d_v;
  Tensor d_bias;  // float, and added to
  u64 d_lse;  // laid out as lse, or 0
  u64 d_sinks;  // float [heads], or 0
  u64 query_slots;  // what the backward pass keeps for each block of rows
  float gradient_scale;  // the caller's scale
  TensorMap d_out_map;
  Tensor q_descale;  // float; a row stands for 128, and an address of 0 for ones
  Tensor k_descale;
  Tensor v_descale;
  Tensor unquantized_q;  // q, k, v and the descales are then in the workspace
  Tensor unquantized_k;
  Tensor unquantized_v;
  u64 transposed_v;  // or 0; v_map is then of this copy, which a kernel before fills
  TensorMap untransposed_v_map;
  u64 call;  // an odd number that tells this call from others, or 0 if it has no workspace
  u64 mistakes;  // u32 for each kind, in host memory: 1 + the sequence that made it
  int is_first_launch;
};

// ==== PTX layer ====

#define DEVICE __device__ __forceinline__
#define KERNEL(threads, ctas) extern "C" __global__ __launch_bounds__(threads, ctas)
#define ARGUMENT(Type) const __grid_constant__ Type
#define UNROLL _Pragma("unroll")
#define ROLLED _Pragma("unroll 1")

DEVICE u32 thread_index() { return threadIdx.x; }

DEVICE u32 lane_index() { return threadIdx.x % 32; }

DEVICE u32 cta_index() { return blockIdx.x; }

// Lane 0's value. It also tells the compiler that the result may live in a uniform register.
DEVICE int warp_uniform(int value) { return __shfl_sync(~0u, value, 0); }

DEVICE float shuffle_xor(float value, int lanes) { return __shfl_xor_sync(~0u, value, lanes); }

DEVICE bool warp_any(bool vote) { return __any_sync(~0u, vote); }

DEVICE void warp_sync() { __syncwarp(); }

DEVICE bool cta_any(bool vote) { return __syncthreads_or(vote); }

DEVICE void barrier_sync(u32 id, u32 threads) { asm volatile("bar.sync %0, %1;" ::"r"(id), "r"(threads) : "memory"); }

DEVICE u32 shared_base() {
  extern __shared__ __align__(1024) unsigned char shared[];
  return (u32)__cvta_generic_to_shared(shared);
}

DEVICE void shared_store_word(u32 address, u32 word) {
  asm volatile("st.shared.u32 [%0], %1;" ::"r"(address), "r"(word) : "memory");
}

DEVICE Words shared_load(u32 address) {
  Words words;
  asm volatile("ld.shared.v4.u32 {%0, %1, %2, %3}, [%4];"
               : "=r"(words.at[0]), "=r"(words.at[1]), "=r"(words.at[2]), "=r"(words.at[3])
               : "r"(address) : "memory");
  return words;
}

// Four 8 x 8 matrices; lane i gives the address of row i % 8 of matrix i / 8.
DEVICE Words load_matrices(u32 address) {
  Words words;
  asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0, %1, %2, %3}, [%4];"
               : "=r"(words.at[0]), "=r"(words.at[1]), "=r"(words.at[2]), "=r"(words.at[3])
               : "r"(address) : "memory");
  return words;
}

// Four 8 x 8 matrices; lane i gives the address of row i % 8 of matrix i / 8.
DEVICE Words load_transposed_matrices(u32 address) {
  Words words;
  asm volatile("ldmatrix.sync.aligned.m8n8.x4.trans.shared.b16 {%0, %1, %2, %3}, [%4];"
               : "=r"(words.at[0]), "=r"(words.at[1]), "=r"(words.at[2]), "=r"(words.at[3])
               : "r"(address) : "memory");
  return words;
}

DEVICE u32 global_load_word(u64 address) {
  u32 word;
  asm volatile("ld.global.u32 %0, [%1];" : "=r"(word) : "l"(address) : "memory");
  return word;
}

DEVICE void global_store_word(u64 address, u32 word) {
  asm volatile("st.global.u32 [%0], %1;" ::"l"(address), "r"(word) : "memory");
}

// Predicated, because a branch around each store would keep them from overlapping.
DEVICE void global_store_if(bool wanted, u64 address, Words words) {
  asm volatile("{ .reg .pred p; setp.ne.u32 p, %5, 0; @p st.global.v4.u32 [%4], {%0, %1, %2, %3}; }"
               ::"r"(words.at[0]), "r"(words.at[1]), "r"(words.at[2]), "r"(words.at[3]),
                 "l"(address), "r"((u32)wanted) : "memory");
}

// Past this SM's cache, for a word that others may change meanwhile.
DEVICE u32 global_load_latest(u64 address) {
  u32 word;
  asm volatile("ld.relaxed.gpu.global.u32 %0, [%1];" : "=r"(word) : "l"(address) : "memory");
  return word;
}

DEVICE float bits_to_float(u32 bits) { return __uint_as_float(bits); }

DEVICE u32 float_to_bits(float value) { return __float_as_uint(value); }

DEVICE float fast_exp2(float x) {
  float y;
  asm("ex2.approx.ftz.f32 %0, %1;" : "=f"(y) : "f"(x));
  return y;
}

DEVICE float fast_log2(float x) {
  float y;
  asm("lg2.approx.ftz.f32 %0, %1;" : "=f"(y) : "f"(x));
  return y;
}

DEVICE float fast_reciprocal(float x) {
  float y;
  asm("rcp.approx.ftz.f32 %0, %1;" : "=f"(y) : "f"(x));
  return y;
}

template <Format FORMAT>
DEVICE u32 pack_pair(float low, float high) {
  u32 pair;
  if (FORMAT == BF16) asm("cvt.rn.bf16x2.f32 %0, %2, %1;" : "=r"(pair) : "f"(low), "f"(high));
  else asm("cvt.rn.f16x2.f32 %0, %2, %1;" : "=r"(pair) : "f"(low), "f"(high));
  return pair;
}

template <Format FORMAT>
DEVICE float unpack_pair(u32 pair, bool upper) {
  float low = __uint_as_float(pair << 16), high = __uint_as_float(pair & 0xffff0000);
  if (FORMAT == FP16)
    asm("{ .reg .b16 l, h; mov.b32 {l, h}, %2; cvt.f32.f16 %0, l; cvt.f32.f16 %1, h; }"
        : "=f"(low), "=f"(high) : "r"(pair));
  return upper ? high : low;
}

// Keeps the compiler from moving uses of these registers across an asynchronous instruction's wait.
template <int N>
DEVICE void pin(float (&values)[N]) { UNROLL for (int i = 0; i < N; i++) asm volatile("" : "+f"(values[i])::"memory"); }
template <int N>
DEVICE void pin(u32 (&values)[N]) { UNROLL for (int i = 0; i < N; i++) asm volatile("" : "+r"(values[i])::"memory"); }
DEVICE void pin(u32 &value) { asm volatile("" : "+r"(value)::"memory"); }

// 16 bytes. Where they do not exist, it reads nothing and writes zeros.
DEVICE void copy_async(u32 to, u64 from, bool exists) {
  asm volatile("cp.async.cg.shared.global.L2::128B [%0], [%1], 16, %2;"
               ::"r"(to), "l"(from), "r"(exists ? 16 : 0) : "memory");
}

// This thread's own.
DEVICE void await_copies() { asm volatile("cp.async.wait_all;" ::: "memory"); }

// d += a b, 16 x 8 x 16.
template <Format FORMAT>
DEVICE void mma(float *d, const u32 *a, u32 b0, u32 b1) {
  if constexpr (FORMAT == BF16)
    asm("mma.sync.aligned.m16n8k16.row.col.f32.bf16.bf16.f32 {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};"
        : "+f"(d[0]), "+f"(d[1]), "+f"(d[2]), "+f"(d[3]) : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b0), "r"(b1));
  else
    asm("mma.sync.aligned.m16n8k16.row.col.f32.f16.f16.f32 {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};"
        : "+f"(d[0]), "+f"(d[1]), "+f"(d[2]), "+f"(d[3]) : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b0), "r"(b1));
}

// d += a b, 16 x 8 x 8. The low 13 bits of a and b are ignored.
DEVICE void mma_tf32(float *d, const float *a, float b0, float b1) {
  asm("mma.sync.aligned.m16n8k8.row.col.f32.tf32.tf32.f32 {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};"
      : "+f"(d[0]), "+f"(d[1]), "+f"(d[2]), "+f"(d[3])
      : "r"(__float_as_uint(a[0])), "r"(__float_as_uint(a[1])),
        "r"(__float_as_uint(a[2])), "r"(__float_as_uint(a[3])),
        "r"(__float_as_uint(b0)), "r"(__float_as_uint(b1)));
}

// ==== End of PTX layer ====

constexpr Format FORMAT = BF16;
[[maybe_unused]] constexpr int HEAD_DIM = 128, VALUE_DIM = 128;
[[maybe_unused]] constexpr float LOG2_E = 1.44269504f;

DEVICE float infinity() { return bits_to_float(0x7f800000); }
DEVICE float not_a_number() { return bits_to_float(0x7fffffff); }
DEVICE float from_half(u32 bits) { return unpack_pair<FORMAT>(bits, false); }
DEVICE int load_int(u64 array, i64 index) { return global_load_word(array + 4 * index); }
DEVICE float load_float(u64 array, i64 index) { return bits_to_float(global_load_word(array + 4 * index)); }
DEVICE void store_float(u64 array, i64 index, float value) {
  global_store_word(array + 4 * index, float_to_bits(value));
}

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

// ---- Mistakes that only the device can see. They are reported through host memory, and give NaN ----

enum Mistake : int {
  NO_MISTAKE,
  BAD_OFFSETS, BAD_SEQUSED, LONGER_THAN_MASK, BAD_CACHE_LENGTH, CACHE_FULL,
  BAD_LEFTPAD, BAD_BATCH_INDEX, BAD_PAGE, BAD_ROTARY_POSITION, SHARED_WORKSPACE,
};

DEVICE void report(const Params &params, int mistake, u32 sequence) {
  global_store_word(params.mistakes + 4 * mistake, sequence + 1);
}

// Each CTA of a call's first launch stamps the workspace with the call's number. Later, any other stamp shows that a
// second call is using it.
DEVICE u64 stamp_address(const Params &params) { return params.workspace + 8; }

DEVICE void stamp_workspace(const Params &params) {
  if (params.call && params.is_first_launch) global_store_word(stamp_address(params), params.call);
}

// It wipes the other call's stamp, whose data is no better.
DEVICE void give_up_workspace(const Params &params) {
  global_store_word(stamp_address(params), 0);
  report(params, SHARED_WORKSPACE, 0);
}

DEVICE bool owns_workspace(const Params &params) {
  const bool owns = !params.call || global_load_latest(stamp_address(params)) == (u32)params.call;
  if (!owns) give_up_workspace(params);
  return owns;
}

// A small kernel's first call. It touches no global memory before.
DEVICE void await_predecessor(const Params &params) {
  if (thread_index() == 0) stamp_workspace(params);
}

// ---- Fragments: a warp's 16 rows, in the accumulator layout that mma.sync and wgmma share ----

constexpr int BLOCK_M = 128;  // query rows in a block
constexpr int BLOCK_N = 48;  // keys in a tile

// A thread holds parts of two rows, its halves. The four lanes of a quad hold the same two.
template <int COLUMNS> struct Fragment {
  static constexpr int SIZE = COLUMNS / 2;
  float at[SIZE];
};
DEVICE constexpr int half_of(int i) { return i / 2 % 2; }
DEVICE constexpr int column_of(int i) { return i / 4 * 8 + i % 2; }  // counted from lane_column()
DEVICE int lane_row(int half) { return lane_index() / 4 + 8 * half; }
DEVICE int lane_column() { return lane_index() % 4 * 2; }

// A fragment, rounded and paired: four words are the A operand for 16 columns.
template <int COLUMNS> struct Pairs {
  static constexpr int SIZE = COLUMNS / 4;
  u32 at[SIZE];
};

struct PerRow { float at[2]; };

// Byte offset of a 16-byte piece in a tile of 128-byte rows, swizzled as TMA and wgmma do it.
DEVICE u32 swizzled(u32 row, u32 piece) { return row * 128 + (piece ^ row % 8) * 16; }

constexpr int BLOCK_COLUMNS = 128;  // of V and the output, in one block
using Scores = Fragment<BLOCK_N>;
using Weights = Pairs<BLOCK_N>;  // exponentiated scores, rounded
using Output = Fragment<128>;

// ---- Sequences: a block's lengths, and where its rows lie in the tensors ----

// Query rows from `row` on, counted within their sequence.
struct Block {
  int batch, head, row;

  DEVICE Block down(int rows) const {
    Block lower = *this;
    lower.row += rows;
    return lower;
  }
};

DEVICE Block warp_uniform(Block block) {
  block.batch = warp_uniform(block.batch);
  block.head = warp_uniform(block.head);
  block.row = warp_uniform(block.row);
  return block;
}

DEVICE int first_column_of(Block block) {
  return 0;
}

DEVICE u32 rows_per_token(const Params &) { return 1; }
DEVICE int block_heads(const Params &params) { return params.heads; }
DEVICE int kv_head_of(const Params &params, int head) { return (u32)head / ((u32)params.heads / params.kv_heads); }
DEVICE int token_of(const Params &params, int row) { return (u32)row / rows_per_token(params); }

// One row of a block, with its own query head, and its token as `row`.
DEVICE Block query_at(const Params &params, Block rows, int down) {
  rows.head = rows.head * rows_per_token(params) + u32(rows.row + down) % rows_per_token(params);
  rows.row = token_of(params, rows.row + down);
  return rows;
}

// Token t has the position t + position among the keys, and may see those from t + lower_diagonal to t + diagonal.
struct Sequence { int q_length, kv_length, position, diagonal, lower_diagonal; };

DEVICE Sequence sequence_of(const Params &params, Block) {
  return {params.q_length, params.kv_length, params.position, params.diagonal, params.lower_diagonal};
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

DEVICE Run query_place(const Params &params, Block block) {
  return {{block.batch, block.head, block.row}, params.q_length - block.row};
}

DEVICE u64 first_lse(const Params &params, Block query) {
  return u64(query.batch * params.heads + query.head) * params.q_length;
}

DEVICE u64 lse_index(const Params &params, Block rows, int down) {
  return first_lse(params, rows) + rows.row + down;
}

DEVICE u64 query_address(const Params &params, const Tensor &tensor, Block rows, int down) {
  return row_address(tensor, query_place(params, rows), down);
}

DEVICE Run key_place(const Params &params, Block block, int kv_head, int key) {
  return {{block.batch, kv_head, key}, params.kv_length - key};
}

// A sequence's first block.
template <bool SOUND = false> DEVICE Block sequence_at(const Params &params, int batch) {
  Block block = {batch};
  return block;
}

DEVICE u32 blocks_in(const Params &params, u32 tokens) {
  return (tokens * rows_per_token(params) + BLOCK_M - 1) / BLOCK_M;
}

// ---- Range: which keys a row sees. Both ends of that range only ever move up with the row ----

// One past the last key of `row`.
DEVICE int key_limit(const Params &params, Sequence sequence, int row) {
  int limit = sequence.kv_length;
  return limit;
}

DEVICE int tiles_holding(u32 keys) { return (keys + BLOCK_N - 1) / BLOCK_N; }

// ---- Mask: the tiles that a block visits, and the scores that they hide ----

// Tiles are visited from count - 1 down to 0. Those below `steady`, down to `last_steady`, need no mask, and every
// row has met a key before it reaches them. The others are edge tiles.
struct KeyTiles { int count, steady, last_steady; };

// Tiles are numbered from the first one that the whole block sees.
DEVICE int unsplit_first_key(const Params &params, Block rows, int tile) {
  return tile * BLOCK_N;
}

DEVICE KeyTiles unsplit_tiles(const Params &params, Block rows, int count) {
  if (!row_exists(params, rows, 0)) return {};
  const Sequence sequence = sequence_of(params, rows);
  const int last_row = min(rows.row + count, row_count(params, rows)) - 1, origin = unsplit_first_key(params, rows, 0);
  const u32 steady_keys = params.scale < 0 ? 0 : max(key_limit(params, sequence, rows.row) - origin - 1, 0);
  return {tiles_holding(key_limit(params, sequence, last_row)), int(steady_keys / BLOCK_N), 0};
}

DEVICE int first_tile_of(Block rows) { return 0; }

DEVICE int first_key_of(const Params &params, Block rows, int tile) {
  return unsplit_first_key(params, rows, first_tile_of(rows) + tile);
}

// The tiles that `count` rows visit.
DEVICE KeyTiles key_tiles(const Params &params, Block rows, int count) {
  return unsplit_tiles(params, rows, count);
}

// Readies an edge tile of 16 rows. The softmax takes the scale as positive.
DEVICE void mask_scores(const Params &params, Scores &scores, Block rows, int tile) {
  if (params.scale < 0)
    UNROLL for (int i = 0; i < Scores::SIZE; i++) scores.at[i] = -scores.at[i];
  const Sequence sequence = sequence_of(params, rows);
  const int first_key = first_key_of(params, rows, tile);
  if (key_limit(params, sequence, rows.row) >= first_key + BLOCK_N) return;
  int visible[2];
  UNROLL for (int half = 0; half < 2; half++)
    visible[half] = key_limit(params, sequence, rows.row + lane_row(half)) - first_key - lane_column();
  UNROLL for (int i = 0; i < Scores::SIZE; i++)
    if (column_of(i) >= visible[half_of(i)]) scores.at[i] = -infinity();
}

// ---- Blocks: the order of the work ----

// Numbers the blocks of `heads` heads that have the same lengths.
struct HeadAndRow { u32 head, row; };

// A head's blocks are neighbours, so they find its K and V in L2.
DEVICE HeadAndRow order_blocks(const Params &params, u32 index, u32, int q_length, int) {
  return {index / blocks_in(params, q_length), index % blocks_in(params, q_length) * BLOCK_M};
}

DEVICE u32 row_block_count(const Params &params) {
  return blocks_in(params, params.q_length) * block_heads(params) * params.batch;
}

DEVICE Block row_block_at(const Params &params, u32 index) {
  const u32 heads = block_heads(params);
  const HeadAndRow at = order_blocks(params, index, params.batch * heads, params.q_length, params.kv_length);
  Block block = sequence_at(params, at.head / heads);
  block.head = at.head % heads, block.row = at.row;
  return block;
}

// The same rows make several blocks where V's columns are sliced, or the keys are split.
constexpr u32 SLICES = 1;
DEVICE u32 split_count(const Params &params) { return 1; }
DEVICE u32 block_count(const Params &params) { return row_block_count(params) * split_count(params) * SLICES; }

DEVICE Block block_at(const Params &params, u32 index) {
  Block block = row_block_at(params, index / SLICES / split_count(params));
  return block;
}

// ---- Fill: results that attention does not compute are zero, or NaN where a mistake has spoiled them ----

template <int COLUMNS> DEVICE void fill_row(const Tensor &tensor, Place place, bool spoiled) {
  const u32 pair = spoiled ? 0x7fff7fff : 0;
  ROLLED for (int column = 0; column < COLUMNS; column += 8)
    global_store_if(true, row_address(tensor, place, 0) + 2 * column, {{pair, pair, pair, pair}});
}

DEVICE void fill_query(const Params &params, Place place, bool spoiled) {
  fill_row<VALUE_DIM>(params.out, place, spoiled);
  const u64 index = u64(place.batch * params.heads + place.head) * params.q_length + place.row;
  if (params.lse) store_float(params.lse, index, spoiled ? not_a_number() : -infinity());
}

// ---- Online softmax: max=surrogate, row_sum=tf32 ----

// Past this, the rounding of top x scale would show in the weights, or overflow them.
constexpr float HUGE_SHIFT = 4096.f;
// A row's top score gets the weight 2^-HEADROOM.
constexpr float HEADROOM = 0.f;

// Softmax arithmetic on TF32 MMAs, as in FlashAttention-T. They cut each value to 10 mantissa bits, and turn a whole
// fragment to NaN if it holds an infinity.

// Spreads `eighths` of a tile's 8-column fragments evenly, so that the two kinds of instruction interleave.
DEVICE constexpr bool on_tensor_cores(int eighths, int fragment) { return fragment * eighths % 8 < eighths; }

DEVICE float constant_in(u32 lanes, float constant) { return lanes >> lane_index() & 1 ? constant : 0.f; }

// x = factor x + the addend of its row, for one fragment.
DEVICE void tensor_multiply_add(float *x, float factor, float upper_addend, float lower_addend) {
  const float rounded = bits_to_float(float_to_bits(factor) + 0x1000);  // so that the cut rounds to nearest
  float d[4] = {upper_addend, lower_addend, upper_addend, lower_addend};
  mma_tf32(d, x, constant_in(0x08040201, rounded), constant_in(0x80402010, rounded));
  x[0] = d[0], x[2] = d[1], x[1] = d[2], x[3] = d[3];
}

// Two rows' sums across the quad, each in two parts.
struct TensorSum {
  float parts[4];

  static DEVICE constexpr int half_in(int part) { return "0101"[part] - '0'; }
  DEVICE void add(const float *x) { mma_tf32(parts, x, constant_in(0x0f0f0f0f, 1.f), constant_in(0xf0f0f0f0, 1.f)); }
  DEVICE void scale(PerRow factor) { UNROLL for (int i = 0; i < 4; i++) parts[i] *= factor.at[half_in(i)]; }
  DEVICE float total(int half) const {
    float sum = 0.f;
    UNROLL for (int i = 0; i < 4; i++) sum += half_in(i) == half ? parts[i] : 0.f;
    return sum;
  }
};

DEVICE PerRow lane_maxima(const Scores &scores) {
  float chains[4];
  UNROLL for (int i = 0; i < Scores::SIZE; i++)
    chains[i % 4] = i < 4 ? scores.at[i] : fmaxf(chains[i % 4], scores.at[i]);
  return {{fmaxf(chains[0], chains[1]), fmaxf(chains[2], chains[3])}};
}

DEVICE float quad_max(float value) {
  value = fmaxf(value, shuffle_xor(value, 1));
  return fmaxf(value, shuffle_xor(value, 2));
}

template <int COLUMNS> DEVICE void scale_rows(Fragment<COLUMNS> &fragment, PerRow factor) {
  UNROLL for (int i = 0; i < fragment.SIZE; i++) fragment.at[i] *= factor.at[half_of(i)];
}

// What the output so far must be multiplied by, once the tensor cores have let go of it.
struct Decay {
  bool needed;
  PerRow factor;
};

struct Softmax {
  PerRow top = {{-infinity(), -infinity()}};  // the unscaled score that the weights are relative to
  float whole_shift = 0.f;
  PerRow sum = {};  // this lane's share
  TensorSum tensor_sum = {};
  int eighths = 0;  // of its fragments that go to the tensor cores; known when compiling

  static DEVICE float shift_for(const Params &params, float score) { return fmaf(score, params.scale_log2, HEADROOM); }
  static DEVICE float unscaled(const Params &params, float x) {
    return x * fast_reciprocal(fmaxf(params.scale_log2, 0x1p-126f));
  }
  static DEVICE bool is_huge(float shift) { return fabsf(shift) > HUGE_SHIFT; }
  DEVICE float origin(int half) const { return top.at[half] == -infinity() ? 0.f : top.at[half]; }
  DEVICE PerRow shifts(const Params &params) const {
    return {{shift_for(params, top.at[0]), shift_for(params, top.at[1])}};
  }

  DEVICE void scale_sums(PerRow factor) {
    UNROLL for (int half = 0; half < 2; half++) sum.at[half] *= factor.at[half];
    tensor_sum.scale(factor);
  }

  // Moves `top` up to this tile's maxima, and says by how much to shift the scaled scores.
  template <bool FIRST> DEVICE Decay raise_top(const Params &params, Scores &scores, PerRow maxima, PerRow &shift) {
    Decay decay = {!FIRST, {}};
    if (FIRST) *this = Softmax();
    UNROLL for (int half = 0; half < 2; half++) {
      const float before = top.at[half];
      top.at[half] = fmaxf(before, quad_max(maxima.at[half]));
      if (!FIRST) decay.factor.at[half] = fast_exp2((before - origin(half)) * params.scale_log2);
      shift.at[half] = shift_for(params, origin(half));
    }
    if (!FIRST) scale_sums(decay.factor);
    if (warp_any(is_huge(shift.at[0]) || is_huge(shift.at[1]))) {
      UNROLL for (int i = 0; i < Scores::SIZE; i++) scores.at[i] -= origin(half_of(i));
      shift = {{HEADROOM, HEADROOM}};
    }
    return decay;
  }

  template <bool STEADY> DEVICE void exponentiate(const Params &params, Scores &scores, PerRow shift) {
    UNROLL for (int first = 0; first < Scores::SIZE; first += 4) {
      float *x = scores.at + first;
      const bool tensor = on_tensor_cores(eighths, first / 4);
      if (STEADY && tensor) tensor_multiply_add(x, params.scale_log2, -shift.at[0], -shift.at[1]);
      else UNROLL for (int i = 0; i < 4; i++)
        x[i] = fmaf(x[i], params.scale_log2, -shift.at[half_of(i)]);
      UNROLL for (int i = 0; i < 4; i++) x[i] = fast_exp2(x[i]);
      if (tensor) tensor_sum.add(x);
      else sum.at[0] += x[0] + x[1], sum.at[1] += x[2] + x[3];
    }
    pin(sum.at);
  }

  // Exponentiates any tile, whatever its scores.
  template <bool FIRST, bool STEADY = false> DEVICE Decay exact_step(const Params &params, Scores &scores) {
    PerRow shift;
    const Decay decay = raise_top<FIRST>(params, scores, lane_maxima(scores), shift);
    exponentiate<STEADY>(params, scores, shift);
    return decay;
  }

  // One top for all 16 rows, because an MMA can rescale the output only by one factor for all of them. Its shift is a
  // whole number, so that factor is a power of two.
  DEVICE Decay share_top(const Params &params, float lane_maximum, PerRow before) {
    float highest = quad_max(lane_maximum);
    UNROLL for (int lanes = 4; lanes < 32; lanes *= 2) highest = fmaxf(highest, shuffle_xor(highest, lanes));
    const float whole = truncf(highest * params.scale_log2);
    Decay decay = {true, {}};
    UNROLL for (int half = 0; half < 2; half++) {
      decay.factor.at[half] = fast_exp2(before.at[half] - whole);
      top.at[half] = unscaled(params, whole);
    }
    whole_shift = whole;
    scale_sums(decay.factor);
    return decay;
  }

  // Edge tiles leave each row its own top.
  DEVICE void begin_steady(const Params &params, Output &output) {
    const PerRow before = {{top.at[0] * params.scale_log2, top.at[1] * params.scale_log2}};
    scale_rows(output, share_top(params, fmaxf(top.at[0], top.at[1]), before).factor);
  }

  DEVICE Decay steady_step(const Params &params, Scores &scores) {
    const PerRow maxima = lane_maxima(scores);
    const float highest = fmaxf(maxima.at[0], maxima.at[1]);
    Decay decay = {false, {}};
    if (warp_any(highest * params.scale_log2 >= whole_shift + 1))
      decay = share_top(params, highest, {{whole_shift, whole_shift}});
    exponentiate<true>(params, scores, {{whole_shift + HEADROOM, whole_shift + HEADROOM}});
    return decay;
  }

  // A row far below its neighbours loses its weights to underflow, and then has a small sum.
  DEVICE bool held(const Params &params, float row_sum, int half) const {
    constexpr float LEAST_SUM = 0x1p-60f;
    return (row_sum >= LEAST_SUM) & (row_sum < infinity()) & !is_huge(shift_for(params, origin(half)));
  }

  static DEVICE void pack(const Scores &scores, Weights &weights) {
    UNROLL for (int i = 0; i < Weights::SIZE; i++)
      weights.at[i] = pack_pair<FORMAT>(scores.at[2 * i], scores.at[2 * i + 1]);
  }

  // Ends a step, once the product that reads the previous weights is done.
  template <bool STEADY>
  DEVICE void finish_step(const Params &params, Decay decay, Scores &scores, Weights &weights, Output &output) {
    if (decay.needed)
      UNROLL for (int first = 0; first < Output::SIZE; first += 4) {
        if (STEADY && on_tensor_cores(eighths, first / 4))
          tensor_multiply_add(output.at + first, decay.factor.at[0], 0.f, 0.f);
        else UNROLL for (int i = first; i < first + 4; i++) output.at[i] *= decay.factor.at[half_of(i)];
      }
    pack(scores, weights);
  }

  DEVICE float row_sum(const Output &output, int half) const {
    const float pair = sum.at[half] + shuffle_xor(sum.at[half], 1);
    return pair + shuffle_xor(pair, 2) + tensor_sum.total(half);
  }

  DEVICE float log_sum_exp(const Params &params, float row_sum, int half) const {
    return fmaf(origin(half), fabsf(params.scale), (fast_log2(row_sum) + HEADROOM) * 0.69314718f);
  }
};

// ---- Tiles in shared memory: chunks of ROWS rows by 64 columns, which all threads fill together ----

constexpr int THREADS = 128;

// 16 bytes into shared memory, or zeros where they do not exist.
DEVICE void copy_piece(u32 to, u64 from, bool exists) {
  copy_async(to, from, exists);
}

// Eight elements.
template <int BYTES> DEVICE void copy(u32 to, u64 from, bool exists) {
  copy_piece(to, from, exists);
}

// Until every thread's copies have landed, and every warp is done with the tiles that it was reading.
DEVICE void await_tiles() {
  await_copies();
  barrier_sync(0, THREADS);
}

template <u32 FIRST, int ROWS, int COLUMNS, int CHUNKS = (COLUMNS + 63) / 64, int BYTES = 2>  // of an element
struct Tile {
  static constexpr int PADDED_COLUMNS = (COLUMNS + 15) / 16 * 16;
  static constexpr u32 CHUNK_BYTES = ROWS * 128;
  u32 stage = 0;
  u64 source = 0;  // of this thread's first piece of the next tile

  DEVICE u32 base(u32 stages_on = 0) const {
    return shared_base() + FIRST + (stage ^ stages_on) * CHUNKS * CHUNK_BYTES;
  }
  DEVICE void aim(const Tensor &tensor, Place from, int first_column = 0) {
    source = row_address(tensor, from, thread_index() / 8) + BYTES * (thread_index() % 8 * 8) + BYTES * first_column;
  }

  // 16 bytes at `column`, which is 16 x step or 8 more. `top_row` is a multiple of 8.
  DEVICE u32 address(int top_row, u32 row, int step, u32 upper_columns) const {
    return base() + step / 4 * CHUNK_BYTES + top_row * 128 + swizzled(row, step % 4 * 2 + upper_columns);
  }

  static constexpr int ROWS_AT_ONCE = THREADS / 8;
  static DEVICE bool has_row(int down) { return down + ROWS_AT_ONCE <= ROWS || down + thread_index() / 8 < ROWS; }

  // This thread's pieces of a row. Absent rows, and the padding columns, become zero: memory there could hold NaN.
  DEVICE void load_row(u32 stages_on, int down, u64 from, bool exists) const {
    const u32 piece = thread_index() % 8, first_row = thread_index() / 8;
    const u32 offset = ROWS_AT_ONCE % 8 ? swizzled(down + first_row, piece) : down * 128 + swizzled(first_row, piece);
    const u32 to = base(stages_on) + offset;
    UNROLL for (int chunk = 0; chunk < CHUNKS; chunk++) {
      const int column = 64 * chunk + 8 * piece;
      if (column < PADDED_COLUMNS)
        copy<BYTES>(to + chunk * CHUNK_BYTES, from + 64 * BYTES * chunk, exists && column < COLUMNS);
    }
  }

  // Loads a tile of which `rows` rows exist, and moves on to the one before it.
  DEVICE void load(const Tensor &tensor, u32 stages_on = 0, int rows = ROWS) {
    u64 from = source;
    source -= ROWS * tensor.row_stride;
    UNROLL for (int down = 0; down < ROWS; down += ROWS_AT_ONCE, from += ROWS_AT_ONCE * tensor.row_stride) {
      if (!has_row(down)) break;
      load_row(stages_on, down, from, rows >= ROWS || int(down + thread_index() / 8) < rows);
    }
  }
};

// ---- Staging: a warp's 16 rows go through shared memory, so that they leave in whole cache lines ----

// Sixteen columns, as the pairs of an MMA fragment, into 16 swizzled rows.
DEVICE void stage_pairs(u32 buffer, int column, Words pairs) {
  UNROLL for (int j = 0; j < 4; j++)
    shared_store_word(buffer + swizzled(lane_row(j % 2), column % 64 / 8 + j / 2) + 2 * lane_column(), pairs.at[j]);
}

DEVICE u32 output_staging(Block rows) {
  return shared_base() + 0 + (u32)rows.row % BLOCK_M * 128;
}

// ---- Writer: lanes store the staged rows themselves ----

// `Target` says where the buffer and each row are, and which elements exist.
template <class Target> struct StagedWriter {
  const Target target;

  DEVICE u32 buffer() const { return target.buffer(); }
  DEVICE void begin(int) const { warp_sync(); }
  DEVICE void put(int column, Words pairs) const { stage_pairs(buffer(), column, pairs); }

  DEVICE void send(int first_column) const {
    const int piece = lane_index() % 8, column = first_column + 8 * piece;
    warp_sync();
    UNROLL for (int down = 0; down < 16; down += 4) {
      const int row = down + lane_index() / 8;
      const u64 to = target.address(row, column);
      const Words values = shared_load(buffer() + swizzled(row, piece));
      global_store_if(target.has(row, column), to, values);
    }
  }
};

struct OutputRows {
  const Params &params;
  const Block rows;

  DEVICE u32 buffer() const { return output_staging(rows); }
  DEVICE bool has(int row, int column) const { return row_exists(params, rows, row) && column < BLOCK_COLUMNS; }
  DEVICE u64 address(int row, int column) const {
    return query_address(params, params.out, rows, row) + 2 * (first_column_of(rows) + column);
  }
};
using Writer = StagedWriter<OutputRows>;

// ---- Epilogue: normalizes a warp's 16 rows and writes them out ----

DEVICE void store_lse(const Params &params, Block rows, int half, float lse) {
  if (lane_column() == 0 && row_exists(params, rows, lane_row(half)) && first_column_of(rows) == 0)
    store_float(params.lse, lse_index(params, rows, lane_row(half)), lse);
}

DEVICE float lse_of(const Params &params, Block rows, const Softmax &softmax, float sum, int half) {
  const float lse = softmax.log_sum_exp(params, sum, half);
  return lse;
}

// Scales, rounds and writes a warp's 16 rows. Returns a number that is finite unless they overflowed.
template <int COLUMNS, class Writer, class Values>
DEVICE float store_fragment(const Writer &writer, const Values &values, PerRow factor) {
  float probe = 0.f;
  UNROLL for (int first = 0; first < COLUMNS; first += 64) {
    writer.begin(first);
    UNROLL for (int column = first; column < first + 64 && column < COLUMNS; column += 16) {
      Words pairs = {};
      UNROLL for (int j = 0; j < 4 && column + j / 2 * 8 < COLUMNS; j++) {
        const int i = column / 2 + 2 * j;
        const float low = values.at[i] * factor.at[half_of(i)], high = values.at[i + 1] * factor.at[half_of(i)];
        pairs.at[j] = pack_pair<FORMAT>(low, high);
        probe = fmaf(low, high, probe);
      }
      writer.put(column, pairs);
    }
    writer.send(first);
  }
  return probe;
}

// Returns whether this lane's results can be trusted.
DEVICE bool store_rows(const Params &params, Block rows, const Softmax &softmax, const Output &output) {
  PerRow sum, inverse;
  UNROLL for (int half = 0; half < 2; half++) {
    sum.at[half] = softmax.row_sum(output, half);
    inverse.at[half] =
        sum.at[half] == 0.f ? 0.f : fast_reciprocal(sum.at[half]);
  }

  [[maybe_unused]] float probe = 0.f;
  if (split_count(params) == 1) {
    probe = store_fragment<BLOCK_COLUMNS>(Writer{params, rows}, output, inverse);
    if (params.lse)
      UNROLL for (int half = 0; half < 2; half++) store_lse(params, rows, half, lse_of(params, rows, softmax, sum.at[half], half));
  }
  bool trusted = fabsf(probe) < infinity();
  UNROLL for (int half = 0; half < 2; half++)
    trusted &= softmax.held(params, sum.at[half], half) | !row_exists(params, rows, lane_row(half));
  return trusted;
}

// ---- Products: S = Q K^T and O += P V. Each piece of K or V is read once, for all of a warp's row tiles ----

constexpr int WARP_ROWS = 32, ROW_TILES = WARP_ROWS / 16;
using QTile = Tile<0, BLOCK_M, HEAD_DIM>;
using KTile = Tile<32768, BLOCK_N, HEAD_DIM, 2, 2>;
using VTile = Tile<57344, BLOCK_N, BLOCK_COLUMNS, 2, 2>;

// d += a b, 16 x 8 x 16.
DEVICE void multiply(float *d, const u32 *a, u32 b0, u32 b1) {
  mma<FORMAT>(d, a, b0, b1);
}

struct Query {
  const int warp_row;

  DEVICE Words read(int row_tile, int step) const {
    return load_matrices(QTile().address(warp_row + 16 * row_tile, lane_index() % 16, step, lane_index() / 16));
  }

  // Adds 16 columns' share to the scores of 16 keys.
  static DEVICE void add_step(Scores (&scores)[ROW_TILES], const Words (&q)[ROW_TILES], const KTile &k,
                              int key, int step) {
    const u32 lane = lane_index();
    const Words keys = load_matrices(k.address(key, lane % 8 + lane / 16 * 8, step, lane / 8 % 2));
    UNROLL for (int r = 0; r < ROW_TILES; r++) {
      multiply(scores[r].at + key / 2, q[r].at, keys.at[0], keys.at[1]);
      multiply(scores[r].at + key / 2 + 4, q[r].at, keys.at[2], keys.at[3]);
    }
  }

  DEVICE void compute_scores(Scores (&scores)[ROW_TILES], const KTile &k) const {
    UNROLL for (int r = 0; r < ROW_TILES; r++) scores[r] = {};
    UNROLL for (int step = 0; step < 8; step++) {
      Words q[ROW_TILES];
      UNROLL for (int r = 0; r < ROW_TILES; r++) q[r] = read(r, step);
      UNROLL for (int key = 0; key < BLOCK_N; key += 16) add_step(scores, q, k, key, step);
    }
  }
};

DEVICE void accumulate_output(Output (&output)[ROW_TILES], const Weights (&weights)[ROW_TILES], const VTile &v) {
  UNROLL for (int key = 0; key < BLOCK_N; key += 16) {
    UNROLL for (int column = 0; column < BLOCK_COLUMNS; column += 16) {
      const Words values = load_transposed_matrices(v.address(key, lane_index() % 16, column / 16, lane_index() / 16));
      UNROLL for (int r = 0; r < ROW_TILES; r++) {
        multiply(output[r].at + column / 2, weights[r].at + key / 4, values.at[0], values.at[1]);
        if (column + 8 < BLOCK_COLUMNS)
          multiply(output[r].at + column / 2 + 4, weights[r].at + key / 4, values.at[2], values.at[3]);
      }
    }
  }
}

// ---- Walk: takes a worker through its tiles from `tile` down, each with the step that it needs ----

enum Step {
  UNSEEN,  // a tile that only other warps' rows see
  EDGE,    // a tile that may need the mask, or the exact softmax
  STEADY,
};

template <class Worker> DEVICE void walk_steady_tiles(const Params &params, Worker &worker, int tile, int last) {
  if (tile >= last) worker.begin_steady();
  // Counted apart from `tile`: ptxas otherwise lets the last exponentials slip past the wait for P V.
  ROLLED for (int left = tile + 1 - last; left > 0; left--) worker.template step<STEADY>(left - 1 + last);
}

template <class Worker> DEVICE void walk_tiles(const Params &params, Worker &worker, int tile, KeyTiles tiles) {
  ROLLED for (; tile >= tiles.steady; tile--) worker.template step<EDGE>(tile);
  walk_steady_tiles(params, worker, tile, 0);
}

// ---- Main loop: a CTA computes one block, and each warp WARP_ROWS of its rows ----

struct Warp {
  const Params &params;
  const Block block;
  Query query;
  KTile k;
  VTile v;
  Softmax softmax[ROW_TILES];
  Output output[ROW_TILES] = {};

  DEVICE Warp(const Params &params, Block block, int warp_row)
      : params(params), block(block), query{warp_row} {
    softmax[0].eighths = 2;
    softmax[1].eighths = 2;
  }

  DEVICE Block rows_of(int row_tile) const { return block.down(query.warp_row + 16 * row_tile); }
  DEVICE int keys_in(int tile) const {
    return sequence_of(params, block).kv_length - first_key_of(params, block, tile);
  }

  // Where tiles follow each other in memory, only the first needs aiming for, and only it can end early.
  template <class Tiles>
  DEVICE void load(Tiles &tiles, const Tensor &tensor, int column, int tile, u32 stages_on, bool may_be_first) {
    tiles.load(tensor, stages_on, may_be_first ? keys_in(tile) : BLOCK_N);
  }
  DEVICE void load_k(int tile, u32 stages_on, bool may_be_first) {
    load(k, params.k, 0, tile, stages_on, may_be_first);
  }
  DEVICE void load_v(int tile, u32 stages_on, bool may_be_first) {
    load(v, params.v, first_column_of(block), tile, stages_on, may_be_first);
  }

  template <Step STEP> DEVICE void step(int tile) {
    await_tiles();
    if (tile > 0) load_k(tile - 1, 1, false), load_v(tile - 1, 1, false);

    Scores scores[ROW_TILES];
    if (STEP != UNSEEN) query.compute_scores(scores, k);

    if (STEP != UNSEEN) {
      Decay decay[ROW_TILES];
      Weights weights[ROW_TILES];
      UNROLL for (int r = 0; r < ROW_TILES; r++) {
        if (STEP == EDGE) mask_scores(params, scores[r], rows_of(r), tile);
        decay[r] = STEP == EDGE ? softmax[r].exact_step<false>(params, scores[r])
                                : softmax[r].steady_step(params, scores[r]);
      }
      UNROLL for (int r = 0; r < ROW_TILES; r++)
        softmax[r].finish_step<STEP == STEADY>(params, decay[r], scores[r], weights[r], output[r]);
      accumulate_output(output, weights, v);
    }
    k.stage ^= 1, v.stage ^= 1;
  }

  DEVICE void begin_steady() { UNROLL for (int r = 0; r < ROW_TILES; r++) softmax[r].begin_steady(params, output[r]); }

  DEVICE void load_first_tiles(int tile) {
    const auto first = key_place(params, block, kv_head_of(params, block.head), first_key_of(params, block, tile));
    const Place keys = first;
    QTile q;
    q.aim(params.q, query_place(params, block));
    k.aim(params.k, keys), v.aim(params.v, keys, first_column_of(block));
    q.load(params.q, 0, row_count(params, block) - block.row);
    load_k(tile, 0, true);
    load_v(tile, 0, true);
  }

  // Returns whether this lane's results can be trusted.
  DEVICE bool run(bool exactly) {
    int tile = key_tiles(params, block, BLOCK_M).count - 1;
    if (tile >= 0) load_first_tiles(tile);

    KeyTiles tiles = key_tiles(params, rows_of(0), WARP_ROWS);
    ROLLED for (; tile >= tiles.count; tile--) step<UNSEEN>(tile);
    if (exactly) tiles.steady = 0;
    walk_tiles(params, *this, tile, tiles);

    bool trusted = true;
    UNROLL for (int r = 0; r < ROW_TILES; r++) trusted &= store_rows(params, rows_of(r), softmax[r], output[r]);
    return trusted;
  }
};

KERNEL(THREADS, 2) void flasht_forward_bf16_d128(ARGUMENT(Params) params) {
  const Block block = warp_uniform(block_at(params, cta_index()));
  const int warp_row = warp_uniform(thread_index() / 32 * WARP_ROWS);
  ROLLED for (bool exactly = false;; exactly = true) {
    const bool trusted = Warp(params, block, warp_row).run(exactly);
    if (exactly || !warp_uniform(cta_any(!trusted))) return;
  }
}
