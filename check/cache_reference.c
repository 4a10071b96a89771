#include "check/cache_reference.h"

#include <inttypes.h>
#include <math.h>

#include "check/e4m3.h"
#include "check/half.h"

static double rotated(const workload *work, const uint16_t *row, int64_t column, int64_t position) {
  const flasht_problem *problem = &work->problem;
  if (!work->rotary[0] || column >= problem->rotary_dim) return half_decode(problem->dtype, row[column]);
  const int64_t pairs = problem->rotary_dim / 2, pair = problem->rotary_interleaved ? column / 2 : column % pairs;
  const int64_t first = problem->rotary_interleaved ? 2 * pair : pair,
                second = first + (problem->rotary_interleaved ? 1 : pairs);
  const int64_t index = position * pairs + pair;
  const double cosine = read_number(work, problem->rotary_dtype, work->rotary[0], index);
  const double sine = read_number(work, problem->rotary_dtype, work->rotary[1], index);
  const double x = half_decode(problem->dtype, row[first]), y = half_decode(problem->dtype, row[second]);
  return column == first ? x * cosine - y * sine : x * sine + y * cosine;
}

void read_query(const query *at, double *values) {
  const flasht_problem *problem = &at->work->problem;
  const int64_t batch = at->sequence.q_batch, token = at->sequence.q_start + at->row;
  const uint16_t *row = workload_row(at->work, FT_Q, batch, at->head, token);
  const int64_t apart = problem->qv.data ? problem->value_dim : 0;
  for (int64_t i = 0; i < apart; i++)
    *values++ = half_decode(problem->dtype, workload_row(at->work, FT_QV, batch, at->head, token)[i]);
  const bool by_position = problem->causal || problem->window_left >= 0 || problem->window_right >= 0 || problem->chunk;
  for (int64_t i = 0; i < problem->head_dim - apart; i++)
    values[i] = half_decode(
        problem->dtype,
        half_encode(problem->dtype, rotated(at->work, row, i, at->sequence.rotary_start + by_position * at->row)));
}

// Adds to `changed` the elements that differ from before the call.
static bool check_new_row(const workload *work, ft_tensor_id id, const sequence_view *sequence, int64_t head,
                          int64_t row, size_t *changed, ft_error *error) {
  const flasht_problem *problem = &work->problem;
  const ft_tensor_id from = id == FT_K ? FT_NEW_K : FT_NEW_V;
  const uint16_t *given =
      workload_row(work, from, work->offsets[1] ? 0 : sequence->number, head, sequence->new_start + row);
  const int64_t key = sequence->cached + row - sequence->kv_start;
  const size_t offset = key_offset(work, id, sequence, head, key);
  const uint16_t *before = work->host[id] + offset, *after = work->appended[id] + offset;
  const bool quantized = is_e4m3(work, id) && !is_e4m3(work, from);
  const double descale = descale_at(work, id, sequence->number, head, key);
  for (int64_t i = 0; i < ft_extent_of(problem, id).columns; i++) {
    double wanted =
        id == FT_K ? rotated(work, given, i, sequence->rotary_start + row) : half_decode(problem->dtype, given[i]);
    if (quantized) wanted = saturate_e4m3(wanted / descale);
    const double spacing = half_spacing(quantized ? FLASHT_E4M3 : problem->dtype, wanted);
    if (!(fabs(half_decode(problem->dtype, after[i]) - wanted) <= spacing / 2 + 1e-6 * (1 + quantized * fabs(wanted))))
      return FT_FAIL(error, FT_INVALID, "row %" PRId64 " of %s for sequence %" PRId64 " is wrong in the cache", row,
                     ft_tensor_name(from), sequence->number);
    *changed += before[i] != after[i];
  }
  return true;
}

bool check_append(const workload *work, ft_error *error) {
  const int64_t heads = work->problem.kv_heads;
  for (ft_tensor_id id = FT_K; id <= FT_V && work->appended[id]; id++) {
    size_t changed = 0;
    for (int64_t number = 0; number < work->problem.batch; number++) {
      const sequence_view sequence = view_sequence(work, number);
      for (int64_t i = 0; i < sequence.new_length * heads; i++)
        if (!check_new_row(work, id, &sequence, i % heads, i / heads, &changed, error)) return false;
    }
    for (size_t i = 0; i < work->elements[id]; i++) changed -= work->host[id][i] != work->appended[id][i];
    if (changed)
      return FT_FAIL(error, FT_INVALID, "the cache %s changed outside the new keys' slots", ft_tensor_name(id));
  }
  return true;
}
