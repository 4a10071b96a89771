#include "cli/workload.h"

#include <math.h>
#include <stdlib.h>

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

static bool allocate_floats(const float **on_device, float **on_host, size_t count, ft_error *error) {
  *on_host = calloc(count + 1, sizeof(float));
  return (*on_host || FT_OUT_OF_MEMORY(error)) && allocate_on_device((void **)on_device, count * sizeof(float), error);
}

// Slopes fall geometrically, as in the ALiBi paper.
static bool make_per_head_values(const flasht_problem *shape, uint64_t state, workload *work, ft_error *error) {
  const size_t heads = (size_t)shape->heads;
  if (work->rows == 0) return true;
  if (shape->alibi_slopes) {
    work->slope_count = (size_t)((shape->batch - 1) * shape->alibi_batch_stride) + heads;
    if (!allocate_floats(&work->problem.alibi_slopes, &work->alibi_slopes, work->slope_count, error)) return false;
    for (size_t i = 0; i < work->slope_count; i++)
      work->alibi_slopes[i] = exp2f(-8.F * (float)(i + 1) / (float)work->slope_count);
  }
  if (shape->sinks) {
    if (!allocate_floats(&work->problem.sinks, &work->sinks, heads, error)) return false;
    for (size_t i = 0; i < heads; i++) work->sinks[i] = (float)(8 * next_uniform(&state) - 2);
  }
  return true;
}

bool create_workload(const flasht_problem *shape, uint64_t seed, workload *work, ft_error *error) {
  flasht_problem problem;
  *work = (workload){0};
  if (!ft_resolve_problem(shape, &problem, error) || !open_gpu(problem.device, error)) return false;
  work->problem = problem;
  work->problem.alibi_slopes = work->problem.sinks = NULL;
  for (ft_tensor_id id = 0; id < FT_TENSOR_COUNT; id++)
    if (!allocate_tensor(work, id, error)) return false;
  work->rows = (size_t)(problem.batch * problem.heads * problem.q_length);
  work->lse = calloc(work->rows + 1, sizeof(float));
  if (!work->lse) return FT_OUT_OF_MEMORY(error);
  fill_inputs(work, seed);
  return make_per_head_values(&problem, seed, work, error) &&
         allocate_on_device((void **)&work->problem.lse, work->rows * sizeof(float), error);
}

void free_workload(workload *work) {
  void *const on_device[] = {work->problem.q.data,
                             work->problem.k.data,
                             work->problem.v.data,
                             work->problem.out.data,
                             work->problem.lse,
                             work->workspace,
                             (void *)work->problem.alibi_slopes,
                             (void *)work->problem.sinks};
  for (size_t i = 0; i < FT_COUNT(on_device); i++)
    if (on_device[i]) gpu.cuMemFree(on_device[i]);
  for (ft_tensor_id id = 0; id < FT_TENSOR_COUNT; id++) free(work->host[id]);
  free(work->lse);
  free(work->alibi_slopes);
  free(work->sinks);
  *work = (workload){0};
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
  return !memory || ft_check_cuda(gpu.cuMemsetD16(memory, HALF_NAN, bytes / 2), "fill GPU memory", error);
}

static bool download(void *to, const void *from, size_t bytes, ft_error *error) {
  return !from || ft_check_cuda(gpu.cuMemcpyDtoH(to, from, bytes), "copy from the GPU", error);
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
  return upload(problem->alibi_slopes, work->alibi_slopes, work->slope_count * sizeof(float), error) &&
         upload(problem->sinks, work->sinks, (size_t)problem->heads * sizeof(float), error);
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
