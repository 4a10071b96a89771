// A problem together with its data, on the host and on the GPU.
#ifndef FLASHT_WORKLOAD_H
#define FLASHT_WORKLOAD_H

#include "runtime/kernel.h"
#include "runtime/mods.h"

typedef struct {
  void *host, *device;
  size_t bytes;
} small_array;

typedef struct {
  flasht_problem problem;            // resolved, and pointing at device memory
  uint16_t *host[FT_TENSOR_COUNT];   // use workload_cell for masks and the bias
  size_t elements[FT_TENSOR_COUNT];  // gaps between rows included
  uint16_t *appended[FT_V + 1];      // K and V as a call with new keys left them
  float *lse, *alibi_slopes, *sinks, *d_lse, *d_sinks, *descales[FT_V + 1];
  int8_t *out_residual;
  int32_t *offsets[2], *used[2];  // of queries, then keys
  int32_t *cache_seqlens, *cache_batch_idx, *cache_leftpad, *page_table, *rotary_seqlens;
  uint64_t *dropout_seed, *dropout_offset;
  void *rotary[2];  // cosines, then sines
  const ft_mod *mods[FT_MOD_KINDS];
  flasht_mod mod_values[FT_MOD_KINDS];                                      // with their tables in host memory
  small_array arrays[FT_ARRAY_COUNT + (FT_MOD_KINDS + 1) * FT_MOD_TABLES];  // owns all of those
  int array_count;
  ft_device device;
  size_t rows;
  void *workspace;
  size_t workspace_bytes;
  bool keeps_plan;                          // run_workload does not make it anew
  const ft_kernel *kernels[FT_PASS_COUNT];  // where set, these run instead of the public calls' choice
} workload;

// Point a shape's slopes, sinks, masks, bias, page table, rotary tables, descales, mods' tables, optional gradients or
// plan at this, and the workload makes up usual ones.
extern void *const ANY_VALUES;

// Allocates for the sizes and strides of `shape`. Inputs are standard normal; gaps and unused cache slots hold NaN.
// The shape's lengths, offsets, cache indices and dropout pointers are in host memory.
// Call free_workload whether or not this succeeds.
bool create_workload(const flasht_problem *shape, uint64_t seed, workload *work, ft_error *error);
void free_workload(workload *work);

uint16_t *workload_row(const workload *work, ft_tensor_id id, int64_t batch, int64_t head, int64_t row);
void *workload_cell(const workload *work, ft_tensor_id id, int64_t batch, int64_t head, int64_t row, int64_t key);

// Of an array of the problem's dtype, or of float32 if `dtype` says so.
double read_number(const workload *work, int64_t dtype, const void *array, int64_t index);
void write_number(const workload *work, int64_t dtype, void *array, int64_t index, double value);

// One sequence as a dense problem, and where it starts in the tensors.
typedef struct {
  flasht_problem problem;
  int64_t number, q_batch, q_start, kv_start;
  int64_t rotary_start;
  int64_t cached, new_start, new_length;  // slots in use before the call, and the keys that it adds
} sequence_view;
sequence_view view_sequence(const workload *work, int64_t sequence);

// Where one of the sequence's keys lies in K or V, in elements.
size_t key_offset(const workload *work, ft_tensor_id id, const sequence_view *sequence, int64_t kv_head, int64_t key);

bool upload_inputs(const workload *work, ft_error *error);
bool download_results(workload *work, ft_error *error);

// Copies the inputs over, fills outputs and workspace with NaN, runs, and copies the results back.
// A backward pass is preceded by a forward one in the same family.
bool run_workload(workload *work, ft_error *error);

// Only queues the kernel, after a run_workload.
bool launch_workload(const workload *work, ft_error *error);

// Gives the workspace the size that the present kernel needs. run_workload does so itself.
bool fit_workspace(workload *work, ft_error *error);

bool check_status(flasht_status status, ft_error *error);

#endif
