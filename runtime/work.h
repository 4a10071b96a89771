// How a kernel divides one problem: its splits, its grids, and the layout of its workspace.
#ifndef FLASHT_WORK_H
#define FLASHT_WORK_H

#include "runtime/parts.h"

// The record's own bytes come first, and with them the call's stamp.
typedef enum {
  FT_ROTATED_Q,
  FT_PARTIAL_OUT,
  FT_PARTIAL_LSE,
  FT_TILE_LISTS,
  FT_QUERY_SLOTS,
  FT_QUERY_SUMS,
  FT_KEY_SUMS,
  FT_QUANTIZED,  // q, then k and v
  FT_DESCALES = FT_QUANTIZED + 3,
  FT_TRANSPOSED_V = FT_DESCALES + 3,
  FT_KEY_CENTERS,
  FT_SCORE_OFFSETS,
  FT_REGION_COUNT,
} ft_region;

typedef struct {
  int64_t splits;
  int64_t tracks;    // the most that the call's plan may use; 0 if it has none
  bool shares_plan;  // flasht_plan makes it, in the caller's memory
  uint64_t plan_digest;
  ft_parts parts;
  int64_t list_batch, list_heads;  // 1 where all share a list of tiles
  int64_t tiles_with_bits;         // in each list
  bool transposes_v, checks_late;
  size_t offsets[FT_REGION_COUNT], workspace_bytes;
  unsigned grids[FT_MAX_LAUNCHES];  // 0 leaves a launch out
} ft_work;

// The copy that holds V transposed has whole squares of 128 keys by 128 bytes.
ft_extent ft_transposed_v_extent(const flasht_problem *problem);

bool ft_divide_work(const ft_record *record, const flasht_problem *problem, int sm_count, ft_work *work,
                    ft_error *error);

// Keeps only the launches that make a shared plan, which the division itself leaves out.
void ft_launch_only_the_planner(const ft_record *record, int sm_count, ft_work *work);

// 0 if the kernel takes no plan.
size_t ft_plan_bytes(const ft_record *record, const flasht_problem *problem);

// What the kernel can need for any problem that is no larger, with or without a plan.
size_t ft_workspace_bound(const ft_record *record, const flasht_problem *problem, int sm_count);

#endif
