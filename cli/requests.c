#include "cli/requests.h"

#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "cli/feasible.h"
#include "cli/setup.h"
#include "generator/files.h"

static int_list or_default(int_list list, int_list fallback) { return list.count ? list : fallback; }

static int next_digit(size_t *index, const int_list *list) {
  const int value = list->values[*index % (size_t)list->count];
  *index /= (size_t)list->count;
  return value;
}

static bool request_combinations(const options *given, ft_kernel_list *requests, ft_error *error) {
  enum { SAME_AS_HEAD_DIM = -1 };
  const ft_key defaults = first_key(given);
  const int_list archs = or_default(given->archs, (int_list){{defaults.arch}, 1});
  const int_list dtypes = or_default(given->dtypes, (int_list){{defaults.dtype}, 1});
  const int_list head_dims = or_default(given->head_dims, (int_list){{defaults.head_dim}, 1});
  const int_list value_dims = or_default(given->value_dims, (int_list){{SAME_AS_HEAD_DIM}, 1});
  const bool bounded_on_the_right = given->window[1] >= 0;  // which takes the causal kernel either way
  const int_list masks = bounded_on_the_right ? (int_list){{1}, 1} : or_default(given->masks, (int_list){{0, 1}, 2});
  const int_list all_shapes = {{FT_SHAPE_LONG, FT_SHAPE_SHORT, FT_SHAPE_DECODE, FT_SHAPE_MIXED}, FT_SHAPE_COUNT};
  const int_list shapes = or_default(given->shapes, all_shapes);
  const int_list passes = or_default(given->passes, (int_list){{FT_FORWARD}, 1});
  const int count =
      passes.count * archs.count * dtypes.count * head_dims.count * value_dims.count * masks.count * shapes.count;

  for (size_t i = 0; i < (size_t)count; i++) {
    size_t index = i;
    ft_request request = {.overrides = given->overrides};
    ft_key *key = &request.key;
    *key = defaults;
    key->shape = next_digit(&index, &shapes);
    key->causal = next_digit(&index, &masks);
    key->value_dim = next_digit(&index, &value_dims);
    key->head_dim = next_digit(&index, &head_dims);
    key->dtype = next_digit(&index, &dtypes);
    key->arch = next_digit(&index, &archs);
    key->pass = next_digit(&index, &passes);
    if (key->value_dim == SAME_AS_HEAD_DIM) key->value_dim = key->head_dim;
    *key = ft_essential_key(*key);
    if (!ft_add_request(requests, &request, error)) return false;
  }
  return true;
}

static bool request_list(const options *given, const char *path, ft_kernel_list *requests, ft_error *error) {
  ft_kernel_list lines = {0};
  bool ok = ft_read_kernel_list(path, &lines, error);
  if (ok && lines.count == 0 && given->list_count > 1) fprintf(stderr, "%s names no kernel\n", ft_input_name(path));
  for (size_t i = 0; ok && i < lines.count; i++) {
    ft_request request = lines.at[i];
    request.key = ft_essential_key(request.key);  // again, since its mod may be defined further down
    const int_list archs = or_default(given->archs, (int_list){{request.key.arch}, 1});
    for (int which = 0; ok && which < archs.count; which++) {
      request.key.arch = archs.values[which];
      ok = ft_add_request(requests, &request, error);
    }
  }
  free(lines.at);
  return ok;
}

static bool request_listed(const options *given, ft_kernel_list *requests, ft_error *error) {
  for (int i = 0; i < given->list_count; i++) {
    if (!request_list(given, given->lists[i], requests, error)) return false;
    sort_requests(requests);  // repeats must not count towards the limit
  }
  return requests->count > 0 ||
         FT_FAIL(error, FT_INVALID, "%s names no kernel: run a workload with FLASHT_RECORD set to a file",
                 given->list_count > 1 ? "--list" : ft_input_name(given->lists[0]));
}

static int in_pack_order(const void *first, const void *second) {
  const ft_request *a = first, *b = second;
  const int by_key = strcmp(ft_format_key(&a->key).text, ft_format_key(&b->key).text);
  return by_key ? by_key : strcmp(a->overrides.text, b->overrides.text);
}

void sort_requests(ft_kernel_list *requests) {
  if (requests->count == 0) return;
  qsort(requests->at, requests->count, sizeof *requests->at, in_pack_order);
  size_t kept = 1;
  for (size_t i = 1; i < requests->count; i++)
    if (in_pack_order(&requests->at[i], &requests->at[kept - 1]) != 0) requests->at[kept++] = requests->at[i];
  requests->count = kept;
}

bool gather_requests(const options *given, ft_kernel_list *requests, ft_error *error) {
  if (!(given->list_count ? request_listed : request_combinations)(given, requests, error)) return false;
  sort_requests(requests);
  if (!given->plan) fprintf(stderr, "planning %zu kernel%s\n", requests->count, requests->count == 1 ? "" : "s");
  return keep_feasible(given, requests, error);
}

bool blame_line(const ft_request *request, ft_error *error) {
  return request->file && FT_FAIL(error, error->kind, "%s, line %d: %s", request->file, request->line, error->message);
}
