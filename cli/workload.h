// A problem together with its data, on the host and on the GPU.
#ifndef FLASHT_WORKLOAD_H
#define FLASHT_WORKLOAD_H

#include "runtime/problem.h"

typedef struct {
  void *host, *device;
  size_t bytes;
} small_array;

typedef struct {
  flasht_problem problem;  // resolved, and pointing at device memory
  uint16_t *host[FT_TENSOR_COUNT];
  size_t elements[FT_TENSOR_COUNT];  // gaps between rows included
  float *lse, *alibi_slopes, *sinks;
  int32_t *offsets[2], *used[2];       // of queries, then keys
  small_array arrays[FT_ARRAY_COUNT];  // owns all of those
  int array_count;
  size_t rows;
  void *workspace;
  size_t workspace_bytes;
} workload;

// Point a shape's alibi_slopes or sinks at this, and the workload makes up usual ones.
extern const float ANY_VALUES;

// Allocates for the sizes and strides of `shape`. Inputs are standard normal, and any gaps hold NaN.
// A ragged shape's offsets and seqused are in host memory.
// Call free_workload whether or not this succeeds.
bool create_workload(const flasht_problem *shape, uint64_t seed, workload *work, ft_error *error);
void free_workload(workload *work);

uint16_t *workload_row(const workload *work, ft_tensor_id id, int64_t batch, int64_t head, int64_t row);

// One sequence as a dense problem, and where it starts in the tensors.
typedef struct {
  flasht_problem problem;
  int64_t q_start, kv_start;
} sequence_view;
sequence_view view_sequence(const workload *work, int64_t sequence);

bool upload_inputs(const workload *work, ft_error *error);

// Copies the inputs over, fills outputs and workspace with NaN, runs, and copies the results back.
bool run_workload(workload *work, ft_error *error);

// Only queues the kernel, after a run_workload.
bool launch_workload(const workload *work, ft_error *error);

bool check_status(flasht_status status, ft_error *error);

uint64_t next_random(uint64_t *state);

#endif
