#include "runtime/launch.h"

#include <float.h>
#include <math.h>

#include "generated/params.h"
#include "runtime/driver.h"

enum {
  FIRST_DRIVER_TO_CAPTURE_OVERLAP = 12030,
};

// A ragged tensor is shown to the kernel as a batch of overlapping entries: entry e is the `total` rows that end before
// row e. A sequence then ends where some entry does, and a tensor map clips it there.
static ft_tensor_view view_of(const flasht_problem *problem, ft_tensor_id id) {
  const flasht_tensor *tensor = ft_tensor_of(problem, id);
  ft_tensor_view view = {(uintptr_t)tensor->data, FT_ELEMENT_BYTES * tensor->batch_stride,
                         FT_ELEMENT_BYTES * tensor->row_stride, FT_ELEMENT_BYTES * tensor->head_stride};
  if (ft_is_ragged(problem)) {
    view.address -= (uint64_t)ft_extent_of(problem, id).rows * (uint64_t)view.row_stride;
    view.batch_stride = view.row_stride;
  }
  return view;
}

static int64_t at_most(int64_t value, int64_t limit) { return value < limit ? value : limit; }

// A bound that lies past every key is pulled in, to fit an int.
static void set_mask(const flasht_problem *problem, ft_params *params) {
  const int64_t position = problem->causal == FLASHT_CAUSAL_TOP_LEFT ? 0 : problem->kv_length - problem->q_length;
  const int64_t right = problem->causal || problem->window_right < 0 ? 0 : problem->window_right;
  const int64_t left = problem->window_left < 0 ? 0 : problem->window_left;
  params->position = (int32_t)position;
  params->diagonal = (int32_t)(position + at_most(right, problem->kv_length - position));
  params->lower_diagonal = (int32_t)(position - at_most(left, problem->q_length + position));
  params->bottom_right = problem->causal != FLASHT_CAUSAL_TOP_LEFT;
  params->window_left = (int32_t)at_most(left, INT32_MAX);
  params->window_right = (int32_t)at_most(right, INT32_MAX);
  params->chunk = (int32_t)problem->chunk;
}

// Each modifier applies the scale that reaches it, and hands another on.
static void set_scales(const flasht_problem *problem, ft_params *params) {
  double scale = problem->scale;
  if (problem->softcap > 0) {
    params->softcap_gain = (float)fmax(fmin(scale / problem->softcap, FLT_MAX), -FLT_MAX);
    scale = problem->softcap;
  }
  if (problem->alibi_slopes) {
    params->alibi_gain = (float)scale;
    scale = 1;
  }
  params->scale = (float)scale;
  // Kernels multiply masked scores (minus infinity) by this, so it must not be 0.
  params->scale_log2 = (float)fmin(fmax(fabs(scale) * M_LOG2E, FLT_TRUE_MIN), FLT_MAX);
}

static ft_params params_of(const flasht_problem *problem, void *workspace) {
  ft_params params = {.q = view_of(problem, FT_Q),
                      .k = view_of(problem, FT_K),
                      .v = view_of(problem, FT_V),
                      .out = view_of(problem, FT_OUT),
                      .lse = (uintptr_t)problem->lse,
                      .workspace = (uintptr_t)workspace,
                      .batch = (int32_t)problem->batch,
                      .heads = (int32_t)problem->heads,
                      .kv_heads = (int32_t)problem->kv_heads,
                      .q_length = (int32_t)ft_extent_of(problem, FT_Q).rows,
                      .kv_length = (int32_t)ft_extent_of(problem, FT_K).rows,
                      .alibi_slopes = (uintptr_t)problem->alibi_slopes,
                      .alibi_batch_stride = problem->alibi_batch_stride,
                      .sinks = (uintptr_t)problem->sinks,
                      .q_offsets = (uintptr_t)problem->cu_seqlens_q,
                      .kv_offsets = (uintptr_t)problem->cu_seqlens_k,
                      .q_used = (uintptr_t)problem->seqused_q,
                      .kv_used = (uintptr_t)problem->seqused_k};
  set_mask(problem, &params);
  set_scales(problem, &params);
  return params;
}

static bool encode_map(const flasht_problem *problem, ft_tensor_id id, ft_box box, ft_tensor_map *map,
                       ft_error *error) {
  // A map cannot be empty, and kernels never load from an empty tensor.
  if (box.rows == 0 || ft_is_empty(problem, id)) return true;
  const ft_extent extent = ft_extent_of(problem, id);
  const ft_tensor_view view = view_of(problem, id);
  if (view.address > (uintptr_t)ft_tensor_of(problem, id)->data)
    return FT_FAIL(error, FT_UNSUPPORTED,
                   "%s is ragged and larger than its own address: split it, or set family=ampere", ft_tensor_names[id]);
  const uint64_t sizes[] = {(uint64_t)extent.columns, (uint64_t)extent.rows, (uint64_t)extent.heads,
                            (uint64_t)(ft_is_ragged(problem) ? extent.rows + 1 : extent.batch)};
  const uint64_t strides[] = {(uint64_t)view.row_stride, (uint64_t)view.head_stride, (uint64_t)view.batch_stride};
  const uint32_t sides[] = {box.columns, box.rows, 1, 1}, steps[] = {1, 1, 1, 1};
  const int status =
      ft_cuda.cuTensorMapEncodeTiled(map, FT_CU_MAP_UINT16, FT_COUNT(sizes), view.address, sizes, strides, sides, steps,
                                     0, FT_CU_MAP_SWIZZLE_128, FT_CU_MAP_PROMOTE_128, 0);
  return ft_check_cuda(status, "describe a tensor to the copy engine", error);
}

static unsigned grid_size(const ft_launch *launch, const flasht_problem *problem, int sm_count) {
  const int64_t blocks = ft_block_count(problem, launch->block_m);
  switch (launch->grid) {
    case FT_GRID_PERSISTENT: return (unsigned)(blocks < sm_count ? blocks : sm_count);
    case FT_GRID_ONE_IF_QUEUED: return blocks > sm_count;
    case FT_GRID_PER_SM: return (unsigned)sm_count;
    case FT_GRID_PER_BLOCK: return (unsigned)blocks;
  }
  return 0;
}

bool ft_launch_kernel(const ft_device *device, const ft_kernel *kernel, const flasht_problem *problem, void *workspace,
                      void *stream, ft_error *error) {
  ft_params params = params_of(problem, workspace);
  ft_tensor_map *const maps[FT_TENSOR_COUNT] = {&params.q_map, &params.k_map, &params.v_map, &params.out_map};
  for (int id = 0; id < FT_TENSOR_COUNT; id++)
    if (!encode_map(problem, (ft_tensor_id)id, kernel->record.boxes[id], maps[id], error)) return false;

  for (int i = 0; i < kernel->record.launch_count; i++) {
    const ft_launch *launch = &kernel->record.launches[i];
    ft_launch_attribute overlap = {FT_CU_LAUNCH_OVERLAP, {1}};
    const ft_launch_config config = {
        .grid = {grid_size(launch, problem, device->sm_count), 1, 1},
        .block = {launch->threads, 1, 1},
        .shared_bytes = launch->shared_bytes,
        .stream = stream,
        .attributes = &overlap,
        .attribute_count = launch->overlap && ft_cuda.version >= FIRST_DRIVER_TO_CAPTURE_OVERLAP};
    void *arguments[] = {&params};  // the driver copies as much of it as this kernel declares
    if (config.grid[0] > 0 &&
        !ft_check_cuda(ft_cuda.cuLaunchKernelEx(&config, kernel->entry_points[i], arguments, NULL), "launch the kernel",
                       error))
      return false;
  }
  return true;
}
