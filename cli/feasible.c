#include "cli/feasible.h"

#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "cli/progress.h"
#include "cli/requests.h"
#include "generator/render.h"

// No table and no overrides can be to blame for a refusal under this.
#define NO_CHOICES "start=derived"

// The ways in which a command's kernels differ. A list's differ only by their architecture and their line.
typedef enum { BY_ARCH, BY_LINE, BY_DTYPE, BY_HEAD_DIM, BY_VALUE_DIM, BY_PASS, BY_MASK, BY_SHAPE, AXIS_COUNT } axis;

static bool agree(const ft_key *a, ft_key b, axis which) {
  switch (which) {
    case BY_ARCH: return a->arch == b.arch;
    case BY_LINE: b.arch = a->arch; return memcmp(a, &b, sizeof b) == 0;
    case BY_DTYPE: return a->dtype == b.dtype && a->features[FT_ALL_E4M3] == b.features[FT_ALL_E4M3];
    case BY_HEAD_DIM: return a->head_dim == b.head_dim;
    case BY_VALUE_DIM: return a->value_dim == b.value_dim;
    case BY_PASS: return a->pass == b.pass;
    case BY_MASK: return a->causal == b.causal;
    default: return a->shape == b.shape;
  }
}

static bool can_be_spared(const ft_kernel_list *requests, const bool *feasible, const ft_request *refused) {
  for (axis which = 0; which < AXIS_COUNT; which++) {
    if (which == BY_LINE && !refused->file) continue;
    size_t i = 0;
    while (i < requests->count && !(feasible[i] && agree(&refused->key, requests->at[i].key, which))) i++;
    if (i == requests->count) return false;
  }
  return true;
}

static bool plan_each(const options *given, const ft_kernel_list *requests, bool *feasible, ft_error *error) {
  progress stage = begin_progress("planned", requests->count);
  for (size_t i = 0; i < requests->count; i++) {
    const ft_request *request = &requests->at[i];
    ft_error of_the_key;
    feasible[i] = ft_check_plan(&request->key, request->overrides.text, error);
    if (!feasible[i] && (error->kind != FT_UNSUPPORTED || ft_check_plan(&request->key, NO_CHOICES, &of_the_key)))
      return blame_line(request, error);
    if (!given->plan) report_progress(&stage, i + 1);
  }
  return true;
}

static bool check_losses(const ft_kernel_list *requests, const bool *feasible, ft_error *error) {
  for (size_t i = 0; i < requests->count; i++) {
    const ft_request *request = &requests->at[i];
    if (feasible[i] || can_be_spared(requests, feasible, request)) continue;
    ft_check_plan(&request->key, request->overrides.text, error);
    return blame_line(request, error);
  }
  return true;
}

// Neighbours with one reason share a line.
static void name_losses(const ft_kernel_list *requests, const bool *feasible) {
  ft_error reason = {0}, next = {0};
  for (size_t first = 0, end = 1; first < requests->count; first = end++) {
    if (feasible[first]) continue;
    ft_check_plan(&requests->at[first].key, NO_CHOICES, &reason);
    while (end < requests->count && !feasible[end] && !ft_check_plan(&requests->at[end].key, NO_CHOICES, &next) &&
           strcmp(next.message, reason.message) == 0)
      end++;
    fprintf(stderr, "left out '%s'", ft_format_key(&requests->at[first].key).text);
    if (end - first > 1) fprintf(stderr, " and %zu more like it", end - first - 1);
    fprintf(stderr, ": %s\n", reason.message);
  }
}

static void leave_out_the_rest(ft_kernel_list *requests, const bool *feasible) {
  name_losses(requests, feasible);
  size_t kept = 0;
  for (size_t i = 0; i < requests->count; i++)
    if (feasible[i]) requests->at[kept++] = requests->at[i];
  requests->count = kept;
}

bool keep_feasible(const options *given, ft_kernel_list *requests, ft_error *error) {
  bool *feasible = calloc(requests->count, sizeof *feasible);
  if (!feasible) return FT_OUT_OF_MEMORY(error);
  const bool ok = plan_each(given, requests, feasible, error) && check_losses(requests, feasible, error);
  if (ok) leave_out_the_rest(requests, feasible);
  free(feasible);
  return ok;
}
