// Generated from templates/plan/params.lua by `./dev generate`. Do not edit.
#ifndef FLASHT_PARAMS_H
#define FLASHT_PARAMS_H

#include <stddef.h>
#include <stdint.h>

typedef struct {
  _Alignas(128) uint64_t opaque[16];
} ft_tensor_map;

typedef struct {
  ft_tensor_map eight_rows, one_row;
} ft_strip_maps;

typedef struct {
  uint64_t address;
  int64_t batch_stride, row_stride, head_stride;  // in bytes
} ft_tensor_view;

typedef struct {
  uint64_t at[16];
} ft_addresses;

typedef struct {
  struct {
    uint64_t address;
    int32_t sizes[4];
  } tables[6];
  int32_t integers[24];
  float floats[12];
} ft_mod_values;

typedef struct {
  uint64_t at[6];
} ft_table_addresses;

typedef struct {
  ft_tensor_map q_map;
  ft_tensor_map k_map;
  ft_tensor_map v_map;
  ft_tensor_map out_map;
  ft_tensor_view q;
  ft_tensor_view k;
  ft_tensor_view v;
  ft_tensor_view out;
  uint64_t lse;  // float [batch, heads, q_length], or 0
  uint64_t workspace;
  int32_t batch;
  int32_t heads;
  int32_t kv_heads;
  int32_t q_length;
  int32_t kv_length;
  int32_t diagonal;  // a causal mask keeps key <= row + diagonal
  float scale;  // on the scores that reach the softmax
  float scale_log2;  // |scale| x log2(e), never 0 or infinite
  int32_t position;  // row + position is a row's own place among the keys
  int32_t lower_diagonal;  // a window keeps key >= row + lower_diagonal
  int32_t chunk;
  float softcap_gain;  // on a score, before tanh
  float bias_gain;  // on a score, before ALiBi or a bias
  uint64_t alibi_slopes;  // float [batch, heads]
  int64_t alibi_batch_stride;  // in floats
  uint64_t sinks;  // float [heads]
  uint64_t q_offsets;  // for a ragged batch, whose q_length and kv_length are totals: int [batch + 1]
  uint64_t kv_offsets;
  uint64_t q_used;  // int [batch], or 0
  uint64_t kv_used;
  int32_t window_left;  // these three stand in for position and the diagonals there
  int32_t window_right;
  int32_t bottom_right;
  int32_t group_size;  // heads / kv_heads
  int32_t splits;  // of the keys, or the parts of a tile or of a merge
  int32_t dropout_threshold;  // a weight is kept if its 16 random bits are at least this
  float dropout_gain;
  uint64_t dropout_seed;  // the number itself
  uint64_t dropout_offset;
  uint64_t dropout_seed_address;  // or 0; takes the seed's place
  uint64_t dropout_offset_address;  // or 0; adds to the offset
  uint64_t partial_out;  // float [rows as in lse, splits, value_dim]
  uint64_t partial_lse;  // float [rows as in lse, splits, 2]: a top score, and log2 of the sum
  ft_tensor_view bias;  // its columns are keys, as are the masks'
  ft_tensor_view mask;
  ft_tensor_view block_mask;
  int32_t block_mask_rows;  // that one element covers
  int32_t block_mask_keys;
  int32_t longest_q;  // the rows and keys that those three cover
  int32_t longest_kv;
  uint64_t tile_lists;  // int [list_batch, list_heads, blocks, 2 + tiles]
  int32_t list_batch;  // 1 where all share a list
  int32_t list_heads;
  uint64_t cache_lengths;  // int [batch], or 0; for a cache, kv_length is the capacity
  uint64_t cache_rows;  // int [batch], or 0
  uint64_t cache_leftpad;  // int [batch], or 0
  uint64_t page_table;
  int64_t page_table_stride;  // in ints
  int32_t page_size;
  int32_t cache_entries;  // the size of K's and V's batch axis
  int32_t piece_rows;  // the box of a cache's tensor maps, which never straddles a page
  int32_t k_entry_steps;  // K's batch stride, in steps of its map's last axis
  int32_t k_row_steps;
  int32_t v_entry_steps;
  int32_t v_row_steps;
  int32_t new_length;  // rows of new_k, which kv_offsets divides if it is set
  ft_tensor_view new_k;
  ft_tensor_view new_v;
  ft_tensor_view unrotated_q;  // q is then its rotated copy
  uint64_t rotary_cos;
  uint64_t rotary_sin;
  uint64_t rotary_lengths;  // int [batch]: the first new key's position
  int32_t rotary_dim;  // or 0
  int32_t rotary_length;
  int32_t rotary_interleaved;
  int32_t rotary_is_float;
  ft_addresses merged_outs;
  ft_addresses merged_lses;
  ft_tensor_view d_out;
  ft_tensor_view d_q;
  ft_tensor_view d_k;
  ft_tensor_view d_v;
  ft_tensor_view d_bias;  // float, and added to
  uint64_t d_lse;  // laid out as lse, or 0
  uint64_t d_sinks;  // float [heads], or 0
  uint64_t query_slots;  // what the backward pass keeps for each block of rows
  float gradient_scale;  // the caller's scale
  ft_tensor_map d_out_map;
  ft_tensor_view q_descale;  // float; a row stands for 128, and an address of 0 for ones
  ft_tensor_view k_descale;
  ft_tensor_view v_descale;
  ft_tensor_view unquantized_q;  // q, k, v and the descales are then in the workspace
  ft_tensor_view unquantized_k;
  ft_tensor_view unquantized_v;
  uint64_t transposed_v;  // or 0; v_map is then of this copy, which a kernel before fills
  ft_tensor_map untransposed_v_map;
  uint64_t call;  // an odd number that tells this call from others, or 0 if it has no workspace
  uint64_t mistakes;  // u32 for each kind, in host memory: 1 + the sequence that made it
  int32_t is_first_launch;
  uint64_t key_centers;  // [batch, kv_heads, head_dim]: what the quantizer takes out of each key
  uint64_t score_offsets;  // float, laid out as lse: what that takes out of a row's scores
  uint64_t query_sums;  // dQ, in float32
  uint64_t key_sums;  // dK and dV of the split tiles, likewise
  int32_t split_heads;  // the last KV heads of a dense batch, whose tiles have `splits` parts
  int32_t part_visits;  // a ragged sequence is split if its tiles have more
  uint64_t out_residual;  // signed bytes, dense in the shape of out, or 0
  ft_strip_maps q_strips;  // for a ragged tensor or a cache
  ft_strip_maps k_strips;
  ft_strip_maps v_strips;
  ft_strip_maps out_strips;  // of d_out, in the backward pass
  uint64_t plan;  // the caller's, or else the workspace
  uint64_t plan_digest;  // of what the host knows that a plan depends on
  int32_t tracks;  // the most that a plan may use, or 0 for a call without one
  ft_tensor_view qv;  // a query's first columns; q then has the others
  ft_mod_values mask_mod;
  ft_mod_values score_mod;
  ft_table_addresses d_tables;  // float, or 0: added to, for score_mod's tables
  int32_t origin_row;  // where a share lies in the whole attention
  int32_t origin_key;
  int32_t origin_batch;
  int32_t origin_head;
  int32_t origin_heads;
  ft_tensor_view running_out;  // float
  uint64_t running_lse;
  int32_t tiles_with_bits;  // that each list has room for
  int32_t checks_late;  // flasht_check_sequences runs beside the main kernel, and not before it
} ft_params;

enum { FT_PARAMS_BYTES = 4080 };

// Expands X(name, number) for each mistake that kernels report.
#define FT_MISTAKES(X) \
  X(BAD_OFFSETS, 1) \
  X(BAD_SEQUSED, 2) \
  X(LONGER_THAN_MASK, 3) \
  X(BAD_CACHE_LENGTH, 4) \
  X(CACHE_FULL, 5) \
  X(BAD_LEFTPAD, 6) \
  X(BAD_BATCH_INDEX, 7) \
  X(BAD_PAGE, 8) \
  X(BAD_ROTARY_POSITION, 9) \
  X(SHARED_WORKSPACE, 10) \
  X(STALE_PLAN, 11)

_Static_assert(offsetof(ft_params, q_map) == 0, "kernels read q_map here");
_Static_assert(offsetof(ft_params, k_map) == 128, "kernels read k_map here");
_Static_assert(offsetof(ft_params, v_map) == 256, "kernels read v_map here");
_Static_assert(offsetof(ft_params, out_map) == 384, "kernels read out_map here");
_Static_assert(offsetof(ft_params, q) == 512, "kernels read q here");
_Static_assert(offsetof(ft_params, k) == 544, "kernels read k here");
_Static_assert(offsetof(ft_params, v) == 576, "kernels read v here");
_Static_assert(offsetof(ft_params, out) == 608, "kernels read out here");
_Static_assert(offsetof(ft_params, lse) == 640, "kernels read lse here");
_Static_assert(offsetof(ft_params, workspace) == 648, "kernels read workspace here");
_Static_assert(offsetof(ft_params, batch) == 656, "kernels read batch here");
_Static_assert(offsetof(ft_params, heads) == 660, "kernels read heads here");
_Static_assert(offsetof(ft_params, kv_heads) == 664, "kernels read kv_heads here");
_Static_assert(offsetof(ft_params, q_length) == 668, "kernels read q_length here");
_Static_assert(offsetof(ft_params, kv_length) == 672, "kernels read kv_length here");
_Static_assert(offsetof(ft_params, diagonal) == 676, "kernels read diagonal here");
_Static_assert(offsetof(ft_params, scale) == 680, "kernels read scale here");
_Static_assert(offsetof(ft_params, scale_log2) == 684, "kernels read scale_log2 here");
_Static_assert(offsetof(ft_params, position) == 688, "kernels read position here");
_Static_assert(offsetof(ft_params, lower_diagonal) == 692, "kernels read lower_diagonal here");
_Static_assert(offsetof(ft_params, chunk) == 696, "kernels read chunk here");
_Static_assert(offsetof(ft_params, softcap_gain) == 700, "kernels read softcap_gain here");
_Static_assert(offsetof(ft_params, bias_gain) == 704, "kernels read bias_gain here");
_Static_assert(offsetof(ft_params, alibi_slopes) == 712, "kernels read alibi_slopes here");
_Static_assert(offsetof(ft_params, alibi_batch_stride) == 720, "kernels read alibi_batch_stride here");
_Static_assert(offsetof(ft_params, sinks) == 728, "kernels read sinks here");
_Static_assert(offsetof(ft_params, q_offsets) == 736, "kernels read q_offsets here");
_Static_assert(offsetof(ft_params, kv_offsets) == 744, "kernels read kv_offsets here");
_Static_assert(offsetof(ft_params, q_used) == 752, "kernels read q_used here");
_Static_assert(offsetof(ft_params, kv_used) == 760, "kernels read kv_used here");
_Static_assert(offsetof(ft_params, window_left) == 768, "kernels read window_left here");
_Static_assert(offsetof(ft_params, window_right) == 772, "kernels read window_right here");
_Static_assert(offsetof(ft_params, bottom_right) == 776, "kernels read bottom_right here");
_Static_assert(offsetof(ft_params, group_size) == 780, "kernels read group_size here");
_Static_assert(offsetof(ft_params, splits) == 784, "kernels read splits here");
_Static_assert(offsetof(ft_params, dropout_threshold) == 788, "kernels read dropout_threshold here");
_Static_assert(offsetof(ft_params, dropout_gain) == 792, "kernels read dropout_gain here");
_Static_assert(offsetof(ft_params, dropout_seed) == 800, "kernels read dropout_seed here");
_Static_assert(offsetof(ft_params, dropout_offset) == 808, "kernels read dropout_offset here");
_Static_assert(offsetof(ft_params, dropout_seed_address) == 816, "kernels read dropout_seed_address here");
_Static_assert(offsetof(ft_params, dropout_offset_address) == 824, "kernels read dropout_offset_address here");
_Static_assert(offsetof(ft_params, partial_out) == 832, "kernels read partial_out here");
_Static_assert(offsetof(ft_params, partial_lse) == 840, "kernels read partial_lse here");
_Static_assert(offsetof(ft_params, bias) == 848, "kernels read bias here");
_Static_assert(offsetof(ft_params, mask) == 880, "kernels read mask here");
_Static_assert(offsetof(ft_params, block_mask) == 912, "kernels read block_mask here");
_Static_assert(offsetof(ft_params, block_mask_rows) == 944, "kernels read block_mask_rows here");
_Static_assert(offsetof(ft_params, block_mask_keys) == 948, "kernels read block_mask_keys here");
_Static_assert(offsetof(ft_params, longest_q) == 952, "kernels read longest_q here");
_Static_assert(offsetof(ft_params, longest_kv) == 956, "kernels read longest_kv here");
_Static_assert(offsetof(ft_params, tile_lists) == 960, "kernels read tile_lists here");
_Static_assert(offsetof(ft_params, list_batch) == 968, "kernels read list_batch here");
_Static_assert(offsetof(ft_params, list_heads) == 972, "kernels read list_heads here");
_Static_assert(offsetof(ft_params, cache_lengths) == 976, "kernels read cache_lengths here");
_Static_assert(offsetof(ft_params, cache_rows) == 984, "kernels read cache_rows here");
_Static_assert(offsetof(ft_params, cache_leftpad) == 992, "kernels read cache_leftpad here");
_Static_assert(offsetof(ft_params, page_table) == 1000, "kernels read page_table here");
_Static_assert(offsetof(ft_params, page_table_stride) == 1008, "kernels read page_table_stride here");
_Static_assert(offsetof(ft_params, page_size) == 1016, "kernels read page_size here");
_Static_assert(offsetof(ft_params, cache_entries) == 1020, "kernels read cache_entries here");
_Static_assert(offsetof(ft_params, piece_rows) == 1024, "kernels read piece_rows here");
_Static_assert(offsetof(ft_params, k_entry_steps) == 1028, "kernels read k_entry_steps here");
_Static_assert(offsetof(ft_params, k_row_steps) == 1032, "kernels read k_row_steps here");
_Static_assert(offsetof(ft_params, v_entry_steps) == 1036, "kernels read v_entry_steps here");
_Static_assert(offsetof(ft_params, v_row_steps) == 1040, "kernels read v_row_steps here");
_Static_assert(offsetof(ft_params, new_length) == 1044, "kernels read new_length here");
_Static_assert(offsetof(ft_params, new_k) == 1048, "kernels read new_k here");
_Static_assert(offsetof(ft_params, new_v) == 1080, "kernels read new_v here");
_Static_assert(offsetof(ft_params, unrotated_q) == 1112, "kernels read unrotated_q here");
_Static_assert(offsetof(ft_params, rotary_cos) == 1144, "kernels read rotary_cos here");
_Static_assert(offsetof(ft_params, rotary_sin) == 1152, "kernels read rotary_sin here");
_Static_assert(offsetof(ft_params, rotary_lengths) == 1160, "kernels read rotary_lengths here");
_Static_assert(offsetof(ft_params, rotary_dim) == 1168, "kernels read rotary_dim here");
_Static_assert(offsetof(ft_params, rotary_length) == 1172, "kernels read rotary_length here");
_Static_assert(offsetof(ft_params, rotary_interleaved) == 1176, "kernels read rotary_interleaved here");
_Static_assert(offsetof(ft_params, rotary_is_float) == 1180, "kernels read rotary_is_float here");
_Static_assert(offsetof(ft_params, merged_outs) == 1184, "kernels read merged_outs here");
_Static_assert(offsetof(ft_params, merged_lses) == 1312, "kernels read merged_lses here");
_Static_assert(offsetof(ft_params, d_out) == 1440, "kernels read d_out here");
_Static_assert(offsetof(ft_params, d_q) == 1472, "kernels read d_q here");
_Static_assert(offsetof(ft_params, d_k) == 1504, "kernels read d_k here");
_Static_assert(offsetof(ft_params, d_v) == 1536, "kernels read d_v here");
_Static_assert(offsetof(ft_params, d_bias) == 1568, "kernels read d_bias here");
_Static_assert(offsetof(ft_params, d_lse) == 1600, "kernels read d_lse here");
_Static_assert(offsetof(ft_params, d_sinks) == 1608, "kernels read d_sinks here");
_Static_assert(offsetof(ft_params, query_slots) == 1616, "kernels read query_slots here");
_Static_assert(offsetof(ft_params, gradient_scale) == 1624, "kernels read gradient_scale here");
_Static_assert(offsetof(ft_params, d_out_map) == 1664, "kernels read d_out_map here");
_Static_assert(offsetof(ft_params, q_descale) == 1792, "kernels read q_descale here");
_Static_assert(offsetof(ft_params, k_descale) == 1824, "kernels read k_descale here");
_Static_assert(offsetof(ft_params, v_descale) == 1856, "kernels read v_descale here");
_Static_assert(offsetof(ft_params, unquantized_q) == 1888, "kernels read unquantized_q here");
_Static_assert(offsetof(ft_params, unquantized_k) == 1920, "kernels read unquantized_k here");
_Static_assert(offsetof(ft_params, unquantized_v) == 1952, "kernels read unquantized_v here");
_Static_assert(offsetof(ft_params, transposed_v) == 1984, "kernels read transposed_v here");
_Static_assert(offsetof(ft_params, untransposed_v_map) == 2048, "kernels read untransposed_v_map here");
_Static_assert(offsetof(ft_params, call) == 2176, "kernels read call here");
_Static_assert(offsetof(ft_params, mistakes) == 2184, "kernels read mistakes here");
_Static_assert(offsetof(ft_params, is_first_launch) == 2192, "kernels read is_first_launch here");
_Static_assert(offsetof(ft_params, key_centers) == 2200, "kernels read key_centers here");
_Static_assert(offsetof(ft_params, score_offsets) == 2208, "kernels read score_offsets here");
_Static_assert(offsetof(ft_params, query_sums) == 2216, "kernels read query_sums here");
_Static_assert(offsetof(ft_params, key_sums) == 2224, "kernels read key_sums here");
_Static_assert(offsetof(ft_params, split_heads) == 2232, "kernels read split_heads here");
_Static_assert(offsetof(ft_params, part_visits) == 2236, "kernels read part_visits here");
_Static_assert(offsetof(ft_params, out_residual) == 2240, "kernels read out_residual here");
_Static_assert(offsetof(ft_params, q_strips) == 2304, "kernels read q_strips here");
_Static_assert(offsetof(ft_params, k_strips) == 2560, "kernels read k_strips here");
_Static_assert(offsetof(ft_params, v_strips) == 2816, "kernels read v_strips here");
_Static_assert(offsetof(ft_params, out_strips) == 3072, "kernels read out_strips here");
_Static_assert(offsetof(ft_params, plan) == 3328, "kernels read plan here");
_Static_assert(offsetof(ft_params, plan_digest) == 3336, "kernels read plan_digest here");
_Static_assert(offsetof(ft_params, tracks) == 3344, "kernels read tracks here");
_Static_assert(offsetof(ft_params, qv) == 3352, "kernels read qv here");
_Static_assert(offsetof(ft_params, mask_mod) == 3384, "kernels read mask_mod here");
_Static_assert(offsetof(ft_params, score_mod) == 3672, "kernels read score_mod here");
_Static_assert(offsetof(ft_params, d_tables) == 3960, "kernels read d_tables here");
_Static_assert(offsetof(ft_params, origin_row) == 4008, "kernels read origin_row here");
_Static_assert(offsetof(ft_params, origin_key) == 4012, "kernels read origin_key here");
_Static_assert(offsetof(ft_params, origin_batch) == 4016, "kernels read origin_batch here");
_Static_assert(offsetof(ft_params, origin_head) == 4020, "kernels read origin_head here");
_Static_assert(offsetof(ft_params, origin_heads) == 4024, "kernels read origin_heads here");
_Static_assert(offsetof(ft_params, running_out) == 4032, "kernels read running_out here");
_Static_assert(offsetof(ft_params, running_lse) == 4064, "kernels read running_lse here");
_Static_assert(offsetof(ft_params, tiles_with_bits) == 4072, "kernels read tiles_with_bits here");
_Static_assert(offsetof(ft_params, checks_late) == 4076, "kernels read checks_late here");

#endif
