#include "cli/workload.h"

#include <math.h>
#include <stdlib.h>
#include <string.h>

#include "cli/gpu.h"
#include "cli/half.h"

enum { NORMAL_SAMPLES = 1 << 14 };

const float ANY_VALUES = 0;

// SplitMix64.
uint64_t next_random(uint64_t *state) {
  uint64_t mixed = *state += 0x9e3779b97f4a7c15;
  mixed = (mixed ^ mixed >> 30) * 0xbf58476d1ce4e5b9;
  mixed = (mixed ^ mixed >> 27) * 0x94d049bb133111eb;
  return mixed ^ mixed >> 31;
}

static double next_uniform(uint64_t *state) { return ((double)(next_random(state) >> 11) + 0.5) * 0x1p-53; }

bool check_status(flasht_status status, ft_error *error) {
  return status == FLASHT_OK || FT_FAIL(error, (ft_failure)status, "%s", flasht_last_error());
}

uint16_t *workload_row(const workload *work, ft_tensor_id id, int64_t batch, int64_t head, int64_t row) {
  const flasht_tensor *tensor = ft_tensor_of(&work->problem, id);
  return work->host[id] + batch * tensor->batch_stride + head * tensor->head_stride + row * tensor->row_stride;
}

static bool allocate_on_device(void **memory, size_t bytes, ft_error *error) {
  return bytes == 0 || ft_check_cuda(gpu.cuMemAlloc(memory, bytes), "allocate GPU memory", error);
}

static bool allocate_tensor(workload *work, ft_tensor_id id, ft_error *error) {
  flasht_tensor *tensor = (flasht_tensor *)ft_tensor_of(&work->problem, id);
  const ft_extent extent = ft_extent_of(&work->problem, id);
  if (ft_is_empty(&work->problem, id)) return true;
  const double elements = (double)(extent.batch - 1) * (double)tensor->batch_stride +
                          (double)(extent.heads - 1) * (double)tensor->head_stride +
                          (double)(extent.rows - 1) * (double)tensor->row_stride + (double)extent.columns;
  work->elements[id] = (size_t)fmin(elements, 0x1p60);
  const size_t bytes = work->elements[id] * sizeof(uint16_t);
  if (!allocate_on_device(&tensor->data, bytes, error)) return false;
  work->host[id] = malloc(bytes);
  if (!work->host[id]) return FT_OUT_OF_MEMORY(error);
  for (size_t i = 0; i < work->elements[id]; i++) work->host[id][i] = HALF_NAN;
  return true;
}

// Drawing from a table keeps large inputs quick to make.
static void fill_inputs(workload *work, uint64_t state) {
  uint16_t samples[NORMAL_SAMPLES];
  for (int i = 0; i < NORMAL_SAMPLES; i++) {
    const double radius = sqrt(-2 * log(next_uniform(&state)));
    samples[i] = half_encode(work->problem.dtype, radius * cos(2 * M_PI * next_uniform(&state)));
  }
  for (ft_tensor_id id = FT_Q; id <= FT_V; id++) {
    const ft_extent extent = ft_extent_of(&work->problem, id);
    for (int64_t i = 0; work->host[id] && i < extent.batch * extent.rows * extent.heads; i++) {
      const int64_t token = i / extent.heads;
      uint16_t *row = workload_row(work, id, token / extent.rows, i % extent.heads, token % extent.rows);
      for (int64_t column = 0; column < extent.columns; column++)
        row[column] = samples[next_random(&state) % NORMAL_SAMPLES];
    }
  }
}

// `count` 4-byte numbers on both sides. The two slots are pointers of any type.
static bool add_array(workload *work, void *host_slot, void *device_slot, size_t count, ft_error *error) {
  small_array *array = &work->arrays[work->array_count++];
  array->bytes = 4 * count;
  array->host = calloc(count + 1, 4);
  if (!array->host) return FT_OUT_OF_MEMORY(error);
  if (!allocate_on_device(&array->device, array->bytes + (count == 0), error)) return false;
  memcpy(host_slot, &array->host, sizeof array->host);
  memcpy(device_slot, &array->device, sizeof array->device);
  return true;
}

// Slopes fall geometrically, as in the ALiBi paper.
static bool make_per_head_values(workload *work, uint64_t state, ft_error *error) {
  flasht_problem *problem = &work->problem;
  const size_t heads = (size_t)problem->heads;
  if (problem->alibi_slopes) {
    const size_t count = (problem->batch ? (size_t)((problem->batch - 1) * problem->alibi_batch_stride) : 0) + heads;
    if (!add_array(work, &work->alibi_slopes, &problem->alibi_slopes, count, error)) return false;
    for (size_t i = 0; i < count; i++) work->alibi_slopes[i] = exp2f(-8.F * (float)(i + 1) / (float)count);
  }
  if (problem->sinks) {
    if (!add_array(work, &work->sinks, &problem->sinks, heads, error)) return false;
    for (size_t i = 0; i < heads; i++) work->sinks[i] = (float)(8 * next_uniform(&state) - 2);
  }
  return true;
}

static bool adopt_lengths(workload *work, int32_t **host, const int32_t **field, int64_t count, ft_error *error) {
  const int32_t *given = *field;
  if (!given) return true;
  if (!add_array(work, host, field, (size_t)count, error)) return false;
  memcpy(*host, given, (size_t)count * sizeof *given);
  return true;
}

bool create_workload(const flasht_problem *shape, uint64_t seed, workload *work, ft_error *error) {
  flasht_problem *problem = &work->problem, resolved;
  *work = (workload){0};
  if (!ft_resolve_problem(shape, &resolved, error) || !open_gpu(resolved.device, error)) return false;
  *problem = resolved;
  for (ft_tensor_id id = 0; id < FT_TENSOR_COUNT; id++)
    if (!allocate_tensor(work, id, error)) return false;
  const ft_extent out = ft_extent_of(problem, FT_OUT);
  work->rows = (size_t)(out.batch * out.heads * out.rows);
  fill_inputs(work, seed);
  return add_array(work, &work->lse, &problem->lse, work->rows, error) && make_per_head_values(work, seed, error) &&
         adopt_lengths(work, &work->offsets[0], &problem->cu_seqlens_q, problem->batch + 1, error) &&
         adopt_lengths(work, &work->offsets[1], &problem->cu_seqlens_k, problem->batch + 1, error) &&
         adopt_lengths(work, &work->used[0], &problem->seqused_q, problem->batch, error) &&
         adopt_lengths(work, &work->used[1], &problem->seqused_k, problem->batch, error);
}

static void free_both(void *host, void *device) {
  free(host);
  if (device) gpu.cuMemFree(device);
}

void free_workload(workload *work) {
  for (ft_tensor_id id = 0; id < FT_TENSOR_COUNT; id++)
    free_both(work->host[id], ft_tensor_of(&work->problem, id)->data);
  for (int i = 0; i < work->array_count; i++) free_both(work->arrays[i].host, work->arrays[i].device);
  free_both(NULL, work->workspace);
  *work = (workload){0};
}

sequence_view view_sequence(const workload *work, int64_t sequence) {
  sequence_view view = {work->problem, 0, 0};
  int64_t *const starts[] = {&view.q_start, &view.kv_start};
  int64_t *const lengths[] = {&view.problem.q_length, &view.problem.kv_length};
  for (int side = 0; side < 2 && work->offsets[side]; side++) {
    *starts[side] = work->offsets[side][sequence];
    *lengths[side] = work->used[side] ? work->used[side][sequence] : work->offsets[side][sequence + 1] - *starts[side];
  }
  return view;
}

static bool provide_workspace(workload *work, ft_error *error) {
  flasht_kernel_info info = {.size = sizeof info};
  if (!check_status(flasht_prepare(&work->problem, &info), error)) return false;
  if (work->workspace) gpu.cuMemFree(work->workspace);
  work->workspace = NULL;
  work->workspace_bytes = info.workspace_bytes;
  return allocate_on_device(&work->workspace, work->workspace_bytes, error);
}

static bool poison(void *memory, size_t bytes, ft_error *error) {
  return !memory || bytes == 0 || ft_check_cuda(gpu.cuMemsetD16(memory, HALF_NAN, bytes / 2), "fill GPU memory", error);
}

static bool download(void *to, const void *from, size_t bytes, ft_error *error) {
  return !from || bytes == 0 || ft_check_cuda(gpu.cuMemcpyDtoH(to, from, bytes), "copy from the GPU", error);
}

bool launch_workload(const workload *work, ft_error *error) {
  return check_status(flasht_forward(&work->problem, work->workspace, work->workspace_bytes, NULL), error);
}

static bool upload(const void *to, const void *from, size_t bytes, ft_error *error) {
  return !to || ft_check_cuda(gpu.cuMemcpyHtoD((void *)to, from, bytes), "copy to the GPU", error);
}

bool upload_inputs(const workload *work, ft_error *error) {
  const flasht_problem *problem = &work->problem;
  for (ft_tensor_id id = FT_Q; id <= FT_V; id++)
    if (!upload(ft_tensor_of(problem, id)->data, work->host[id], work->elements[id] * sizeof(uint16_t), error))
      return false;
  for (const small_array *array = work->arrays; array < work->arrays + work->array_count; array++)
    if (array->bytes > 0 && !upload(array->device, array->host, array->bytes, error)) return false;
  return true;
}

bool run_workload(workload *work, ft_error *error) {
  const flasht_problem *problem = &work->problem;
  const size_t out_bytes = work->elements[FT_OUT] * sizeof(uint16_t), lse_bytes = work->rows * sizeof(float);
  return upload_inputs(work, error) && provide_workspace(work, error) &&
         poison(work->workspace, work->workspace_bytes, error) && poison(problem->out.data, out_bytes, error) &&
         poison(problem->lse, lse_bytes, error) && launch_workload(work, error) && await_gpu(error) &&
         download(work->host[FT_OUT], problem->out.data, out_bytes, error) &&
         download(work->lse, problem->lse, lse_bytes, error);
}
