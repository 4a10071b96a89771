#include "check/workload.h"

#include <math.h>
#include <stdlib.h>
#include <string.h>

#include "check/e4m3.h"
#include "check/gpu.h"
#include "check/half.h"
#include "check/inputs.h"
#include "check/mods.h"
#include "runtime/launch.h"
#include "runtime/mistakes.h"
#include "runtime/tensor_maps.h"

static _Alignas(16) uint64_t any_values;
void *const ANY_VALUES = &any_values;

bool check_status(flasht_status status, ft_error *error) {
  return status == FLASHT_OK || FT_FAIL(error, (ft_failure)status, "%s", flasht_last_error());
}

uint16_t *workload_row(const workload *work, ft_tensor_id id, int64_t batch, int64_t head, int64_t row) {
  id = ft_holder_of(&work->problem, id);
  const flasht_tensor *tensor = ft_tensor_of(&work->problem, id);
  return work->host[id] + batch * tensor->batch_stride + head * tensor->head_stride + row * tensor->row_stride;
}

void *workload_cell(const workload *work, ft_tensor_id id, int64_t batch, int64_t head, int64_t row, int64_t key) {
  const flasht_tensor *tensor = ft_tensor_of(&work->problem, id);
  const int64_t index = batch * tensor->batch_stride + head * tensor->head_stride + row * tensor->row_stride + key;
  return (char *)work->host[id] + index * ft_element_bytes(&work->problem, id);
}

double read_number(const workload *work, int64_t dtype, const void *array, int64_t index) {
  if (dtype == FLASHT_FP32) return ((const float *)array)[index];
  return half_decode(work->problem.dtype, ((const uint16_t *)array)[index]);
}

void write_number(const workload *work, int64_t dtype, void *array, int64_t index, double value) {
  if (dtype == FLASHT_FP32) ((float *)array)[index] = (float)value;
  else ((uint16_t *)array)[index] = half_encode(work->problem.dtype, value);
}

static size_t bytes_of(const workload *work, ft_tensor_id id) {
  return work->elements[id] * (size_t)ft_element_bytes(&work->problem, id);
}

static bool allocate_on_device(void **memory, size_t bytes, ft_error *error) {
  return bytes == 0 || ft_check_cuda(gpu.cuMemAlloc(memory, bytes), "allocate GPU memory", error);
}

static bool allocate_tensor(workload *work, ft_tensor_id id, ft_error *error) {
  flasht_tensor *tensor = (flasht_tensor *)ft_tensor_of(&work->problem, id);
  const ft_extent extent = ft_extent_of(&work->problem, id);
  const ft_tensor_id holder = ft_holder_of(&work->problem, id);
  if (ft_is_empty(&work->problem, id) || holder != id) {
    tensor->data = holder != id ? ft_tensor_of(&work->problem, holder)->data : NULL;
    return true;
  }
  const double elements = (double)(extent.batch - 1) * (double)tensor->batch_stride +
                          (double)(extent.heads - 1) * (double)tensor->head_stride +
                          (double)(extent.rows - 1) * (double)tensor->row_stride + (double)extent.columns;
  work->elements[id] = (size_t)fmin(elements, 0x1p60);
  if (!allocate_on_device(&tensor->data, bytes_of(work, id), error)) return false;
  const size_t bytes = bytes_of(work, id) * (is_e4m3(work, id) ? 2 : 1);
  const bool appended_to = (id == FT_K || id == FT_V) && !ft_is_empty(&work->problem, FT_NEW_K);
  work->host[id] = malloc(bytes + 1);
  if (!work->host[id] || (appended_to && !(work->appended[id] = malloc(bytes)))) return FT_OUT_OF_MEMORY(error);
  for (size_t i = 0; i < (bytes + 1) / 2; i++) work->host[id][i] = HALF_NAN;
  return true;
}

// Gives an optional array memory on both sides, with the shape's values if it has some. Slots are pointers of any type.
static bool adopt(workload *work, void *host_slot, void *problem_slot, int64_t bytes, ft_error *error) {
  const void *given = NULL;
  memcpy(&given, problem_slot, sizeof given);
  if (!given) return true;
  small_array *array = &work->arrays[work->array_count++];
  array->bytes = (size_t)bytes;
  array->host = calloc(array->bytes + 1, 1);
  if (!array->host) return FT_OUT_OF_MEMORY(error);
  if (given != ANY_VALUES) memcpy(array->host, given, array->bytes);
  if (!allocate_on_device(&array->device, array->bytes + (bytes == 0), error)) return false;
  memcpy(host_slot, &array->host, sizeof array->host);
  memcpy(problem_slot, &array->device, sizeof array->device);
  return true;
}

static bool adopt_arrays(workload *work, ft_error *error) {
  flasht_problem *problem = &work->problem;
  const int64_t batch = problem->batch, last = batch > 0 ? batch - 1 : 0;
  const int64_t pages = problem->page_table
                            ? last * problem->page_table_stride + ft_divide_up(problem->kv_length, problem->page_size)
                            : 0;
  const int64_t rotary_bytes = problem->rotary_cos ? problem->rotary_length * problem->rotary_dim *
                                                         (problem->rotary_dtype == FLASHT_FP32 ? 2 : 1)
                                                   : 0;
  problem->lse = ANY_VALUES;
  if (problem->pass == FLASHT_BACKWARD) problem->out_residual = ANY_VALUES;
  const struct {
    void *host_slot, *problem_slot;
    int64_t bytes;
  } arrays[] = {
      {&work->lse, &problem->lse, 4 * (int64_t)work->rows},
      {&work->alibi_slopes, &problem->alibi_slopes, 4 * (last * problem->alibi_batch_stride + problem->heads)},
      {&work->sinks, &problem->sinks, 4 * problem->heads},
      {&work->offsets[0], &problem->cu_seqlens_q, 4 * (batch + 1)},
      {&work->offsets[1], &problem->cu_seqlens_k, 4 * (batch + 1)},
      {&work->used[0], &problem->seqused_q, 4 * batch},
      {&work->used[1], &problem->seqused_k, 4 * batch},
      {&work->dropout_seed, &problem->dropout_seed_pointer, 8},
      {&work->dropout_offset, &problem->dropout_offset_pointer, 8},
      {&work->cache_seqlens, &problem->cache_seqlens, 4 * batch},
      {&work->cache_batch_idx, &problem->cache_batch_idx, 4 * batch},
      {&work->cache_leftpad, &problem->cache_leftpad, 4 * batch},
      {&work->page_table, &problem->page_table, 4 * pages},
      {&work->rotary[0], &problem->rotary_cos, rotary_bytes},
      {&work->rotary[1], &problem->rotary_sin, rotary_bytes},
      {&work->rotary_seqlens, &problem->rotary_seqlens, 4 * batch},
      {&work->d_lse, &problem->d_lse, 4 * (int64_t)work->rows},
      {&work->d_sinks, &problem->d_sinks, 4 * problem->heads},
      {&work->out_residual, &problem->out_residual, (int64_t)work->rows * problem->value_dim},
      {&work->descales[FT_Q], &problem->q_descale.data, 4 * descale_span(problem, FT_Q)},
      {&work->descales[FT_K], &problem->k_descale.data, 4 * descale_span(problem, FT_K)},
      {&work->descales[FT_V], &problem->v_descale.data, 4 * descale_span(problem, FT_V)},
  };
  for (size_t i = 0; i < FT_COUNT(arrays); i++)
    if (!adopt(work, arrays[i].host_slot, arrays[i].problem_slot, arrays[i].bytes, error)) return false;
  if (problem->latent) problem->v_descale = problem->k_descale, work->descales[FT_V] = work->descales[FT_K];
  return true;
}

// Tables' gradients are computed, but only the Python tests check them.
static bool adopt_mod(workload *work, ft_mod_kind kind, uint64_t seed, ft_error *error) {
  flasht_mod *on_device = (flasht_mod *)ft_given_mod(&work->problem, kind), *on_host = &work->mod_values[kind];
  const ft_mod *mod = work->mods[kind] = ft_mod_of(&work->problem, kind);
  *on_host = *on_device;
  for (int i = 0; mod && i < FT_MOD_TABLES; i++) {
    if (!mod->tables[i].axes) continue;
    const int64_t bytes = (int64_t)table_bytes(mod, on_host, i);
    const bool is_made_up = on_host->tables[i].data == ANY_VALUES;
    void *gradient = NULL;
    if (!adopt(work, &on_host->tables[i].data, &on_device->tables[i].data, bytes, error) ||
        (kind == FT_SCORE_MOD && !adopt(work, &gradient, &work->problem.d_tables[i], 2 * bytes, error)))
      return false;
    if (is_made_up) fill_table(mod, on_host, i, (void *)on_host->tables[i].data, &seed);
  }
  return true;
}

bool create_workload(const flasht_problem *shape, uint64_t seed, workload *work, ft_error *error) {
  flasht_problem resolved;
  *work = (workload){0};
  const ft_device *device = ft_resolve_problem(shape, &resolved, error) ? open_gpu(resolved.device, error) : NULL;
  if (!device) return false;
  work->device = *device;
  work->problem = resolved;
  for (ft_tensor_id id = 0; id < FT_TENSOR_COUNT; id++)
    if (!allocate_tensor(work, id, error)) return false;
  const ft_extent out = ft_extent_of(&resolved, FT_OUT);
  work->rows = (size_t)(out.batch * out.heads * out.rows);
  if (!adopt_arrays(work, error) || !adopt_mod(work, FT_MASK_MOD, seed, error) ||
      !adopt_mod(work, FT_SCORE_MOD, seed, error))
    return false;
  fill_inputs(work, seed);
  return true;
}

static void free_both(void *host, void *device) {
  free(host);
  if (device && device != ANY_VALUES) gpu.cuMemFree(device);
}

void free_workload(workload *work) {
  for (ft_tensor_id id = 0; id < FT_TENSOR_COUNT; id++)
    if (ft_holder_of(&work->problem, id) == id) free_both(work->host[id], ft_tensor_of(&work->problem, id)->data);
  for (int i = 0; i < work->array_count; i++) free_both(work->arrays[i].host, work->arrays[i].device);
  free_both(NULL, work->workspace);
  free_both(NULL, work->problem.plan);
  free(work->appended[FT_K]);
  free(work->appended[FT_V]);
  *work = (workload){0};
}

static void view_cache(const workload *work, sequence_view *view) {
  const int64_t capacity = work->problem.kv_length, number = view->number;
  const int32_t *offsets = work->offsets[1];
  view->cached = work->cache_seqlens ? work->cache_seqlens[number] : capacity;
  view->rotary_start = work->rotary_seqlens ? work->rotary_seqlens[number] : view->cached;
  view->new_start = offsets ? offsets[number] : 0;
  view->new_length = offsets ? offsets[number + 1] - offsets[number] : work->problem.new_length;
  view->kv_start = work->cache_leftpad ? work->cache_leftpad[number] : 0;
  view->problem.kv_length = view->cached + view->new_length - view->kv_start;
}

sequence_view view_sequence(const workload *work, int64_t sequence) {
  const flasht_problem *problem = &work->problem;
  sequence_view view = {.problem = *problem, .number = sequence, .q_batch = ft_is_ragged(problem) ? 0 : sequence};
  int64_t *const starts[] = {&view.q_start, &view.kv_start};
  int64_t *const lengths[] = {&view.problem.q_length, &view.problem.kv_length};
  for (int side = 0; side < 2; side++) {
    if (!ft_has_ragged_rows(problem, side ? FT_K : FT_Q)) continue;
    *starts[side] = work->offsets[side][sequence];
    *lengths[side] = work->used[side] ? work->used[side][sequence] : work->offsets[side][sequence + 1] - *starts[side];
  }
  if (ft_has_cache(problem)) view_cache(work, &view);
  return view;
}

size_t key_offset(const workload *work, ft_tensor_id id, const sequence_view *sequence, int64_t kv_head, int64_t key) {
  const flasht_problem *problem = &work->problem;
  int64_t entry = ft_has_ragged_rows(problem, id) ? 0 : sequence->number, row = sequence->kv_start + key;
  if (work->cache_batch_idx) entry = work->cache_batch_idx[entry];
  if (work->page_table) {
    entry = work->page_table[entry * problem->page_table_stride + row / problem->page_size];
    row %= problem->page_size;
  }
  return (size_t)(workload_row(work, id, entry, kv_head, row) - work->host[ft_holder_of(problem, id)]);
}

static bool divide_own_work(const workload *work, const flasht_problem *problem, ft_work *division, ft_error *error) {
  return ft_divide_work(&work->kernels[problem->pass]->record, problem, work->device.sm_count, division, error);
}

static bool provide_workspace(workload *work, const flasht_problem *problem, ft_error *error) {
  flasht_kernel_info info = {.size = sizeof info};
  ft_work division;
  const bool own = work->kernels[problem->pass] != NULL;
  if (!(own ? divide_own_work(work, problem, &division, error) : check_status(flasht_prepare(problem, &info), error)))
    return false;
  const size_t bytes = own ? division.workspace_bytes : info.workspace_bytes;
  if (bytes == work->workspace_bytes) return true;
  if (work->workspace) gpu.cuMemFree(work->workspace);
  work->workspace = NULL;
  work->workspace_bytes = bytes;
  return allocate_on_device(&work->workspace, bytes, error);
}

bool fit_workspace(workload *work, ft_error *error) { return provide_workspace(work, &work->problem, error); }

static bool poison(void *memory, size_t bytes, ft_error *error) {
  return !memory || bytes == 0 || ft_check_cuda(gpu.cuMemsetD16(memory, HALF_NAN, bytes / 2), "fill GPU memory", error);
}

static bool download(void *to, const void *from, size_t bytes, ft_error *error) {
  return !to || !from || bytes == 0 || ft_check_cuda(gpu.cuMemcpyDtoH(to, from, bytes), "copy from the GPU", error);
}

static bool launch_own_kernel(const workload *work, const flasht_problem *problem, ft_error *error) {
  const ft_kernel *kernel = work->kernels[problem->pass];
  ft_work division;
  ft_params params;
  if (!divide_own_work(work, problem, &division, error)) return false;
  ft_fill_params(problem, &division, work->workspace, &params);
  return ft_open_mailbox(&work->device, &params.mistakes, error) &&
         ft_encode_maps(problem, &kernel->record, ft_encode_clipped, &params, error) &&
         ft_launch_kernel(kernel, &division, &params, NULL, error);
}

static bool launch(const workload *work, const flasht_problem *problem, ft_error *error) {
  if (work->kernels[problem->pass]) return launch_own_kernel(work, problem, error);
  const bool backward = problem->pass == FLASHT_BACKWARD;
  return check_status(
      (backward ? flasht_backward : flasht_forward)(problem, work->workspace, work->workspace_bytes, NULL), error);
}

bool launch_workload(const workload *work, ft_error *error) { return launch(work, &work->problem, error); }

static bool upload(const void *to, const void *from, size_t bytes, ft_error *error) {
  return !to || ft_check_cuda(gpu.cuMemcpyHtoD((void *)to, from, bytes), "copy to the GPU", error);
}

bool upload_inputs(const workload *work, ft_error *error) {
  const flasht_problem *problem = &work->problem;
  for (ft_tensor_id id = 0; id < FT_TENSOR_COUNT; id++) {
    if (ft_is_result(id) || !work->host[id]) continue;
    if (!(is_e4m3(work, id) ? upload_e4m3(work, id, error)
                            : upload(ft_tensor_of(problem, id)->data, work->host[id], bytes_of(work, id), error)))
      return false;
  }
  for (const small_array *array = work->arrays; array < work->arrays + work->array_count; array++)
    if (array->bytes > 0 && !upload(array->device, array->host, array->bytes, error)) return false;
  return true;
}

bool download_results(workload *work, ft_error *error) {
  if (!await_gpu(error)) return false;
  for (ft_tensor_id id = 0; id < FT_TENSOR_COUNT; id++) {
    void *to = id == FT_K || id == FT_V ? work->appended[id] : ft_is_result(id) ? work->host[id] : NULL;
    if (!(to && is_e4m3(work, id) ? download_e4m3(work, id, to, error)
                                  : download(to, ft_tensor_of(&work->problem, id)->data, bytes_of(work, id), error)))
      return false;
  }
  return download(work->lse, work->problem.lse, work->rows * sizeof(float), error) &&
         download(work->out_residual, work->problem.out_residual, work->rows * (size_t)work->problem.value_dim,
                  error) &&
         download(work->d_sinks, work->problem.d_sinks, (size_t)work->problem.heads * sizeof(float), error);
}

static bool spoil_results(const workload *work, ft_error *error) {
  const flasht_problem *problem = &work->problem;
  for (ft_tensor_id id = 0; (int)id < FT_HEAD_TENSOR_COUNT; id++)
    if (ft_is_result(id) && !poison(ft_tensor_of(problem, id)->data, bytes_of(work, id), error)) return false;
  return poison(problem->lse, work->rows * sizeof(float), error) &&
         poison(problem->out_residual, work->rows * (size_t)problem->value_dim, error) &&
         poison(problem->d_sinks, (size_t)problem->heads * sizeof(float), error) &&
         (!problem->d_bias.data ||
          ft_check_cuda(gpu.cuMemsetD8(problem->d_bias.data, 0, bytes_of(work, FT_D_BIAS)), "clear d_bias", error));
}

static bool run_pass(workload *work, const flasht_problem *problem, ft_error *error) {
  return provide_workspace(work, problem, error) && poison(work->workspace, work->workspace_bytes, error) &&
         launch(work, problem, error) && await_gpu(error);
}

static bool make_plan(workload *work, ft_error *error) {
  flasht_problem *problem = &work->problem;
  flasht_kernel_info info = {.size = sizeof info};
  if (!problem->plan || work->keeps_plan) return true;
  if (!check_status(flasht_prepare(problem, &info), error)) return false;
  free_both(NULL, problem->plan);
  problem->plan = NULL;
  problem->plan_bytes = info.plan_bytes;
  return allocate_on_device(&problem->plan, info.plan_bytes, error) && poison(problem->plan, info.plan_bytes, error) &&
         (!problem->plan || check_status(flasht_plan(problem, NULL), error));
}

bool run_workload(workload *work, ft_error *error) {
  flasht_problem forward = work->problem;
  forward.pass = FLASHT_FORWARD;
  forward.schedule = forward.schedule && strstr(forward.schedule, "family=ampere") ? "family=ampere" : NULL;
  return upload_inputs(work, error) && spoil_results(work, error) && make_plan(work, error) &&
         (work->problem.pass == FLASHT_FORWARD || run_pass(work, &forward, error)) &&
         run_pass(work, &work->problem, error) && download_results(work, error);
}
