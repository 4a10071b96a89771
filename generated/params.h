// Generated from templates/params.lua by `./dev generate`. Do not edit.
#ifndef FLASHT_PARAMS_H
#define FLASHT_PARAMS_H

#include <stddef.h>
#include <stdint.h>

typedef struct {
  _Alignas(128) uint64_t opaque[16];
} ft_tensor_map;

typedef struct {
  uint64_t address;
  int64_t batch_stride, row_stride, head_stride;  // in bytes
} ft_tensor_view;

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
  float alibi_gain;  // on a score, before the bias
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
} ft_params;

enum { FT_PARAMS_BYTES = 780 };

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
_Static_assert(offsetof(ft_params, alibi_gain) == 704, "kernels read alibi_gain here");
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

#endif
