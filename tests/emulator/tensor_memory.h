// The state of an SM's tensor memory, and of what orders the accesses to it.
//
// Each warp's loads, stores and MMAs are three agents, whose accesses have numbers. An access is legal only if its warp
// has seen the end of those that it conflicts with. A wait lets a warp see its own, and fences and barriers pass that
// on.
#ifndef EMULATOR_TENSOR_MEMORY_H
#define EMULATOR_TENSOR_MEMORY_H

#include "tests/emulator/primitives.h"

typedef enum { LOAD, STORE, MMA, ACCESS_KINDS } access_kind;
enum {
  TENSOR_LANES = 128,
  TENSOR_COLUMNS = 512,
  BAND_LANES = 16,
  WARPGROUPS = 8,
  AGENTS = 4 * WARPGROUPS * ACCESS_KINDS
};
enum { MAX_MMAS = 256, MAX_TENSOR_LOADS = 8 };

typedef struct {
  uint32_t agent, number;
} cell_access;

typedef struct {
  uint32_t done[AGENTS];
} knowledge;

// A warp's. Barriers carry what it has heard, and a fence on either side joins that with what it has seen.
typedef struct {
  uint32_t issued[ACCESS_KINDS];
  knowledge seen, heard;
} tensor_order;

// Of one column in a band of lanes: its last write, and the reads since.
typedef struct {
  cell_access written, multiplied, loaded[WARPGROUPS];
  uint64_t product;  // the sums, shape and kind of the MMA that wrote it
} cell_history;

// A commit if it has a barrier.
typedef struct {
  struct thread *issuer;
  emu_tensor_operands operands;
  uint64_t issued_at, fenced_at;
  uint32_t barrier;
  bool is_lazy;  // the MMAs before it run only when no thread can
  knowledge tells;
} pending_mma;

typedef struct {
  uint32_t first_column, columns;  // of the allocation
  bool was_allocated, is_relinquished;
  uint32_t mmas_issued, mmas_done;
  pending_mma mmas[MAX_MMAS];
  cell_history history[TENSOR_LANES / BAND_LANES][TENSOR_COLUMNS];
  float cells[TENSOR_LANES][TENSOR_COLUMNS];
} tensor_memory;

struct cta;

// tensor_memory.c
void reset_tensor_memory(struct cta *owner);
void check_tensor_memory_is_free(const struct cta *owner);
void learn(knowledge *to, const knowledge *from);
cell_access next_access(access_kind kind);
void note_access(cell_access by, bool writes, uint64_t product, uint32_t lane, uint32_t column);

// tensor_mma.c
bool has_eager_mma(const struct cta *owner);
void run_next_mma(struct cta *owner);

#endif
