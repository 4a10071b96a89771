#include <stdlib.h>
#include <string.h>

#include "runtime/flasht.h"
#include "runtime/launch.h"
#include "runtime/lookup.h"
#include "runtime/mistakes.h"
#include "runtime/mods.h"
#include "runtime/packs.h"
#include "runtime/settings.h"
#include "runtime/tensor_maps.h"
#include "runtime/version_1.h"

_Static_assert((int)FT_SYSTEM == (int)FLASHT_ERROR_SYSTEM, "ft_failure follows flasht_status");

enum { WORKSPACE_ALIGNMENT = 16 };

static _Thread_local ft_error last_error;

static flasht_status finish(bool ok, const ft_error *error) {
  if (ok) return FLASHT_OK;
  last_error = *error;
  return (flasht_status)error->kind;
}

// A call in progress: the problem is valid, its GPU is current, and its kernel is loaded.
typedef struct {
  flasht_problem problem;
  const ft_device *device;
  const ft_kernel *kernel;
  ft_work work;
  uint64_t mailbox;
  bool pushed;
} call;

static bool choose_device(call *current, ft_error *error) {
  const flasht_problem *problem = &current->problem;
  const void *memory = problem->q.data ? problem->q.data : problem->out.data ? problem->out.data : problem->plan;
  current->device = ft_choose_device(problem->device, memory, error);
  return current->device != NULL;
}

static bool enter_device(call *current, ft_error *error) {
  return choose_device(current, error) && ft_enter_device(current->device, &current->pushed, error);
}

static bool enter(call *current, ft_error *error) {
  if (!enter_device(current, error)) return false;
  const ft_key key = ft_key_of(&current->problem, current->device->arch);
  current->kernel = ft_find_kernel(current->device, &key, current->problem.schedule, error);
  if (!current->kernel ||
      !ft_divide_work(&current->kernel->record, &current->problem, current->device->sm_count, &current->work, error))
    return false;
  const bool may_report = current->work.workspace_bytes > 0 || ft_has_cache(&current->problem);
  return !may_report || ft_open_mailbox(current->device, &current->mailbox, error);
}

flasht_status flasht_supported(const flasht_problem *problem) {
  ft_error error;
  call current = {0};
  if (!ft_resolve_problem(problem, &current.problem, &error) || !choose_device(&current, &error))
    return finish(false, &error);
  const ft_key key = ft_key_of(&current.problem, current.device->arch);
  return finish(ft_kernel_is_available(&key, current.problem.schedule, &error), &error);
}

static bool check_info(const flasht_kernel_info *info, ft_error *error) {
  return !info || info->size >= offsetof(flasht_kernel_info, origin) + sizeof info->origin ||
         FT_FAIL(error, FT_INVALID, "info.size is %zu: set it to sizeof(flasht_kernel_info)", info->size);
}

static void describe(const ft_kernel *kernel, size_t workspace_bytes, size_t plan_bytes, flasht_kernel_info *info) {
  if (!info) return;
  const flasht_kernel_info result = {info->size,       workspace_bytes, kernel->key,
                                     kernel->schedule, kernel->origin,  plan_bytes};
  memcpy(info, &result, info->size < sizeof result ? info->size : sizeof result);
}

flasht_status flasht_prepare(const flasht_problem *problem, flasht_kernel_info *info) {
  ft_error error;
  call current = {0};
  const bool ok =
      check_info(info, &error) && ft_resolve_problem(problem, &current.problem, &error) && enter(&current, &error);
  ft_leave_device(current.pushed);
  if (ok)
    describe(current.kernel, current.work.workspace_bytes, ft_plan_bytes(&current.kernel->record, &current.problem),
             info);
  return finish(ok, &error);
}

static size_t larger(size_t a, size_t b) { return a > b ? a : b; }

static bool prepare_every_shape(call *current, flasht_kernel_info *info, ft_error *error) {
  const flasht_problem *problem = &current->problem;
  size_t workspace_bytes = 0, plan_bytes = 0;
  ft_key key = ft_key_of(problem, current->device->arch);
  for (key.shape = 0; key.shape < FT_SHAPE_COUNT; key.shape++) {
    if (!ft_may_have_shape(problem, (ft_shape)key.shape)) continue;
    const ft_kernel *kernel = ft_find_kernel(current->device, &key, problem->schedule, error);
    if (!kernel) return false;
    workspace_bytes = larger(workspace_bytes, ft_workspace_bound(&kernel->record, problem, current->device->sm_count));
    plan_bytes = larger(plan_bytes, ft_plan_bytes(&kernel->record, problem));
    describe(kernel, workspace_bytes, plan_bytes, info);
  }
  return ft_open_mailbox(current->device, &current->mailbox, error);
}

flasht_status flasht_prepare_up_to(const flasht_problem *problem, flasht_kernel_info *info) {
  ft_error error;
  call current = {0};
  const bool ok = check_info(info, &error) && ft_resolve_for_pass(problem, FLASHT_FORWARD, &current.problem, &error) &&
                  enter_device(&current, &error) && prepare_every_shape(&current, info, &error);
  ft_leave_device(current.pushed);
  return finish(ok, &error);
}

static bool check_scratch(const call *current, const char *name, void *memory, size_t bytes, size_t needed,
                          void *stream, ft_error *error) {
  if (needed == 0) return true;
  if (!memory || bytes < needed)
    return FT_FAIL(error, FT_INVALID, "%s has %zu bytes and needs %zu: flasht_prepare gives the size", name,
                   memory ? bytes : 0, needed);
  if ((uintptr_t)memory % WORKSPACE_ALIGNMENT != 0)
    return FT_FAIL(error, FT_INVALID, "%s (%p) is not aligned to %d bytes", name, memory, WORKSPACE_ALIGNMENT);
  return ft_check_residence(current->device, name, memory, stream, error);
}

static bool check_plan(const call *current, void *stream, ft_error *error) {
  const flasht_problem *problem = &current->problem;
  const size_t needed = current->work.shares_plan ? ft_plan_bytes(&current->kernel->record, problem) : 0;
  return check_scratch(current, "the plan", problem->plan, problem->plan_bytes, needed, stream, error);
}

static bool check_workspace(const call *current, void *workspace, size_t bytes, void *stream, ft_error *error) {
  const uintptr_t start = (uintptr_t)workspace, plan = (uintptr_t)current->problem.plan;
  if (current->work.shares_plan && plan < start + current->work.workspace_bytes &&
      start < plan + ft_plan_bytes(&current->kernel->record, &current->problem))
    return FT_FAIL(error, FT_INVALID, "the plan lies in the workspace: give it its own memory");
  return check_scratch(current, "the workspace", workspace, bytes, current->work.workspace_bytes, stream, error);
}

static bool check_arrays(const call *current, void *stream, ft_error *error) {
  const ft_arrays arrays = ft_arrays_of(&current->problem);
  for (int i = 0; i < FT_ARRAY_COUNT; i++)
    if (arrays.at[i].data && !ft_check_residence(current->device, arrays.at[i].name, arrays.at[i].data, stream, error))
      return false;
  return check_plan(current, stream, error);
}

static bool check_tables(const call *current, void *stream, ft_error *error) {
  ft_tables tables;
  ft_list_tables(&current->problem, &tables);
  for (int i = 0; i < tables.count; i++) {
    if (!tables.at[i].data)
      return FT_FAIL(error, FT_INVALID, "%s.data is NULL: point it at device memory", tables.at[i].name);
    if (!ft_check_residence(current->device, tables.at[i].name, tables.at[i].data, stream, error)) return false;
  }
  return true;
}

static bool check_tensors(const call *current, void *stream, ft_error *error) {
  const flasht_problem *problem = &current->problem;
  for (ft_tensor_id id = 0; id < FT_TENSOR_COUNT; id++)
    if (!ft_is_empty(problem, id) &&
        !ft_check_residence(current->device, ft_tensor_name(id), ft_tensor_of(problem, id)->data, stream, error))
      return false;
  return check_arrays(current, stream, error) && check_tables(current, stream, error);
}

// Checks everything that needs the GPU, and fills in the parameters.
static bool begin_call(call *current, void *workspace, size_t workspace_bytes, void *stream, ft_params *params,
                       ft_error *error) {
  if (!ft_require_pointers(&current->problem, error) || !enter(current, error) ||
      !check_tensors(current, stream, error) || !check_workspace(current, workspace, workspace_bytes, stream, error))
    return false;
  ft_fill_params(&current->problem, &current->work, workspace, params);
  params->mistakes = current->mailbox;
  const ft_record *record = &current->kernel->record;
  return ft_is_version_1(record) ? ft_address_for_version_1(&current->problem, record, params, error) &&
                                       ft_clear_residual_for_version_1(&current->problem, stream, error)
                                 : ft_encode_maps(&current->problem, record, ft_encode_clipped, params, error);
}

static flasht_status end_call(const call *current, bool ready, ft_params *params, void *stream, ft_error *error) {
  const bool ok = ready && ft_launch_kernel(current->kernel, &current->work, params, stream, error);
  ft_leave_device(current->pushed);
  if (ok) ft_log(FT_LOG_CALLS, "ran %s from %s", current->kernel->key, current->kernel->origin);
  return finish(ok, error);
}

static flasht_status run_pass(const flasht_problem *problem, int pass, void *workspace, size_t workspace_bytes,
                              void *stream) {
  ft_error error;
  call current = {0};
  ft_params params;
  if (!ft_resolve_for_pass(problem, pass, &current.problem, &error)) return finish(false, &error);
  const flasht_problem *resolved = &current.problem;
  const bool writes_nothing =
      ft_is_empty(resolved, FT_OUT) && ft_is_empty(resolved, FT_NEW_K) && ft_is_empty(resolved, FT_D_K);
  if (writes_nothing && !(pass == FLASHT_BACKWARD && resolved->d_sinks)) return FLASHT_OK;
  return end_call(&current, begin_call(&current, workspace, workspace_bytes, stream, &params, &error), &params, stream,
                  &error);
}

flasht_status flasht_forward(const flasht_problem *problem, void *workspace, size_t workspace_bytes, void *stream) {
  return run_pass(problem, FLASHT_FORWARD, workspace, workspace_bytes, stream);
}

flasht_status flasht_plan(const flasht_problem *problem, void *stream) {
  ft_error error;
  call current = {0};
  ft_params params;
  if (!ft_resolve_for_pass(problem, FLASHT_FORWARD, &current.problem, &error)) return finish(false, &error);
  if (!current.problem.plan)
    return finish(FT_FAIL(&error, FT_INVALID, "problem.plan is NULL: point it at device memory"), &error);
  const bool ready = enter(&current, &error) && check_arrays(&current, stream, &error);
  if (ready) {
    ft_launch_only_the_planner(&current.kernel->record, current.device->sm_count, &current.work);
    ft_fill_params(&current.problem, &current.work, NULL, &params);
    params.call = 0, params.mistakes = current.mailbox;
  }
  return end_call(&current, ready, &params, stream, &error);
}

flasht_status flasht_backward(const flasht_problem *problem, void *workspace, size_t workspace_bytes, void *stream) {
  return run_pass(problem, FLASHT_BACKWARD, workspace, workspace_bytes, stream);
}

static bool check_part(const call *current, const char *name, const void *part, const void *whole, uintptr_t alignment,
                       void *stream, ft_error *error) {
  if (!part || (uintptr_t)part % alignment != 0 || part == whole)
    return FT_FAIL(error, FT_INVALID, "%s (%p) must be aligned to %d bytes, and be neither NULL nor the result", name,
                   part, (int)alignment);
  return ft_check_residence(current->device, name, part, stream, error);
}

flasht_status flasht_merge(const flasht_problem *problem, const void *const *outs, const float *const *lses,
                           size_t count, void *stream) {
  ft_error error;
  call current = {0};
  ft_params params;
  _Static_assert(FT_COUNT(params.merged_outs.at) == FLASHT_MAX_PARTS, "the parameters hold every part");
  if (!ft_resolve_for_pass(problem, FLASHT_MERGE, &current.problem, &error)) return finish(false, &error);
  current.problem.running_out.data = NULL;
  if (!outs || !lses || count < 1 || count > FLASHT_MAX_PARTS)
    return finish(FT_FAIL(&error, FT_INVALID, "there are %zu parts to merge: give from 1 to %d at a time",
                          outs && lses ? count : 0, FLASHT_MAX_PARTS),
                  &error);
  if (ft_is_empty(&current.problem, FT_OUT)) return FLASHT_OK;
  bool ready = begin_call(&current, NULL, 0, stream, &params, &error);
  for (size_t i = 0; ready && i < count; i++) {
    ready = check_part(&current, "a part's out", outs[i], current.problem.out.data, 16, stream, &error) &&
            check_part(&current, "a part's lse", lses[i], current.problem.lse, 4, stream, &error);
    params.merged_outs.at[i] = (uintptr_t)outs[i];
    params.merged_lses.at[i] = (uintptr_t)lses[i];
  }
  params.splits = (int32_t)count;
  return end_call(&current, ready, &params, stream, &error);
}

flasht_status flasht_accumulate(const flasht_problem *problem, void *stream) {
  ft_error error;
  call current = {0};
  ft_params params;
  const flasht_problem *own = &current.problem;
  if (!ft_resolve_for_pass(problem, FLASHT_MERGE, &current.problem, &error)) return finish(false, &error);
  if (ft_is_empty(own, FT_OUT)) return FLASHT_OK;
  if (!own->running_out.data || !own->running_lse || !own->lse || own->lse == own->running_lse)
    return finish(FT_FAIL(&error, FT_INVALID, "running_out, running_lse and lse must each have memory of its own"),
                  &error);
  return end_call(&current, begin_call(&current, NULL, 0, stream, &params, &error), &params, stream, &error);
}

flasht_status flasht_check(flasht_mistake *mistake) {
  ft_error error;
  flasht_mistake found = {FLASHT_NO_MISTAKE, 0, -1};
  const bool ok = !ft_take_mistake(&found, &error);
  if (mistake) *mistake = found;
  return finish(ok, &error);
}

flasht_status flasht_add_pack(const char *path) {
  ft_error error;
  return finish(path ? ft_add_packs(path, &error) : FT_FAIL(&error, FT_INVALID, "the pack's path is NULL"), &error);
}

flasht_status flasht_add_pack_bytes(const void *data, size_t size) {
  ft_error error;
  if (!data || size > FT_PACK_MAX_BYTES)
    return finish(FT_FAIL(&error, FT_INVALID, "the pack's data is NULL, or over 2,000 MiB"), &error);
  const ft_bytes copy = {malloc(size + 1), size};
  if (!copy.data) return finish(FT_OUT_OF_MEMORY(&error), &error);
  memcpy(copy.data, data, size);
  return finish(ft_add_pack_bytes(copy, &error), &error);
}

const char *flasht_last_error(void) { return last_error.message; }

const char *flasht_status_name(flasht_status status) {
  static const char *const NAMES[] = {"FLASHT_OK",           "FLASHT_ERROR_INVALID",   "FLASHT_ERROR_UNSUPPORTED",
                                      "FLASHT_ERROR_DRIVER", "FLASHT_ERROR_NO_KERNEL", "FLASHT_ERROR_COMPILE",
                                      "FLASHT_ERROR_PACK",   "FLASHT_ERROR_SYSTEM"};
  return (size_t)status < FT_COUNT(NAMES) ? NAMES[status] : "unknown status";
}

const char *flasht_version(void) { return FLASHT_VERSION; }
