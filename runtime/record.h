// A launch record travels with each cubin and says how to run it. docs/packs.md gives its text form.
#ifndef FLASHT_RECORD_H
#define FLASHT_RECORD_H

#include <stdint.h>

#include "runtime/problem.h"

enum { FT_MAX_LAUNCHES = 8, FT_MOST_PARTS = 64 };

// Packs depend on these rules: one may be added, but none may change its meaning.
typedef enum {
  FT_GRID_PERSISTENT,          // one CTA for each SM, or for each block if those are fewer
  FT_GRID_ONE_IF_QUEUED,       // one CTA if there are more blocks than SMs, or else no launch
  FT_GRID_PER_BLOCK,           // one CTA for each block
  FT_GRID_PER_SM,              // one CTA for each SM
  FT_GRID_PER_LIST,            // one CTA for each list of tiles
  FT_GRID_PER_ROWS,            // one CTA for each block_m rows of the output, all heads counted
  FT_GRID_PER_SLOT,            // one CTA for each block and each split tile, and at least one
  FT_GRID_PER_KEY_TILE,        // one CTA for each tile of each KV head, or each part of one that is split
  FT_GRID_PERSISTENT_ON_KEYS,  // one CTA for each SM, or for each such tile or part if those are fewer
  FT_GRID_PER_DESCALE,         // one CTA for each descale of q, k and v that a quantizer makes
  FT_GRID_PER_KV_HEAD,         // one CTA for each KV head of each sequence
  FT_GRID_PER_TRACK,           // one CTA for each block_m rows of a block, for each track that a plan may have
} ft_grid_rule;

typedef enum {
  FT_WHEN_ATTENDING,
  FT_WHEN_APPENDING,
  FT_WHEN_SPLITTING,
  FT_WHEN_TRANSPOSING,
  FT_WHEN_WRITING,        // attending or appending
  FT_WHEN_CHECKING,       // writing, unless flasht_plan has launched it already or the call checks late
  FT_WHEN_PLANNING,       // the same, but only for a call that has a plan
  FT_WHEN_CHECKING_LATE,  // for a small call that neither plans nor appends
} ft_condition;

typedef struct {
  char entry[192];
  ft_grid_rule grid;
  ft_condition when;
  uint32_t block_m, threads, shared_bytes;
  uint32_t columns;  // of a visit's products, if the next launch can use SMs that this one leaves
  uint32_t overlap;  // the kernel waits for its predecessor by itself, so it may start early
} ft_launch;

enum { FT_MAPPED_COUNT = FT_D_OUT + 1 };

typedef struct {
  uint32_t columns, rows;  // 0 if the tensor has no map
} ft_box;

typedef struct {
  uint32_t rows, keys;  // of a block and a tile
  uint32_t packed;      // a block holds a KV head's query heads, and the keys can be split
  uint32_t slices;      // blocks that share out the same rows' columns
  uint32_t resident;    // CTAs that fit on an SM together
} ft_tiling;

typedef struct {
  uint32_t params_bytes;
  ft_tiling tiling;
  uint32_t workspace_bytes, workspace_per_sequence;
  bool workspace_if_queued;    // those bytes are needed only if there are more blocks than SMs
  uint32_t bits_bytes;         // for a tile whose mask is saved after its list; 0 if none is
  uint32_t slot_bytes;         // of the workspace, for each block
  uint32_t query_sums_bytes;   // for each row of each head
  uint32_t key_sums_bytes;     // for each split tile; 0 if the kernel cannot split them
  uint32_t parts;              // of every tile; 0 lets each call choose
  uint32_t transposed_v_rows;  // V is transposed into the workspace if each key serves this many rows; 0 for never
  uint32_t plan_bytes, plan_per_sequence;
  uint32_t most_tracks;  // of a plan; 0 if the kernel takes none
  ft_box boxes[FT_MAPPED_COUNT];
  ft_launch launches[FT_MAX_LAUNCHES];
  int launch_count;
} ft_record;

// Refuses whatever it does not know, since that is from a later release and may matter.
bool ft_parse_record(const char *text, ft_record *record, ft_error *error);

#endif
