#include "check/unfused.h"

#include <math.h>
#include <stdlib.h>

#include "check/cache_reference.h"
#include "check/e4m3.h"
#include "check/half.h"

unfused *create_unfused(const workload *work) {
  const size_t keys = (size_t)(ft_extent_of(&work->problem, FT_K).rows + work->problem.kv_length);
  unfused *row = calloc(1, sizeof *row + 3 * keys * sizeof(double));
  if (!row) return NULL;
  row->work = work;
  row->dots = (double *)(row + 1);
  row->weights = row->dots + keys;
  row->spare = row->weights + keys;
  for (size_t bits = 0; bits < FT_COUNT(row->decoded); bits++)
    row->decoded[bits] = half_decode(work->problem.dtype, (uint16_t)bits);
  return row;
}

double round_to(const unfused *row, int precision, double value) {
  if (precision == FLOAT64) return value;
  return precision == FLOAT32 ? (float)value : row->decoded[half_encode(precision, value)];
}

const uint16_t *kv_row(const unfused *row, ft_tensor_id id, int64_t key) {
  const workload *work = row->work;
  const int64_t kv_head = row->at.head / (work->problem.heads / work->problem.kv_heads);
  id = ft_holder_of(&work->problem, id);
  return (work->appended[id] ? work->appended[id] : work->host[id]) +
         key_offset(work, id, &row->at.sequence, kv_head, key);
}

static double key_descale(const unfused *row, ft_tensor_id id, int64_t key) {
  const flasht_problem *problem = &row->work->problem;
  return descale_at(row->work, id, row->at.sequence.number, row->at.head / (problem->heads / problem->kv_heads), key);
}

static void find_sequence(unfused *row, position at) {
  const workload *work = row->work;
  int64_t number = at.batch;
  for (int64_t step = INT64_C(1) << 30; work->offsets[0] && step > 0; step /= 2)
    if (number + step < work->problem.batch && work->offsets[0][number + step] <= at.row) number += step;
  row->in_a_sequence = false;
  row->keys = (key_range){0, 0};
  if (work->problem.batch == 0) return;
  row->at = (query){work, view_sequence(work, number), at.head, at.row};
  row->at.row -= row->at.sequence.q_start;
  row->in_a_sequence = row->at.row >= 0 && row->at.row < row->at.sequence.problem.q_length;
  if (row->in_a_sequence) row->keys = keys_seen(&row->at.sequence.problem, row->at.row);
}

void take_row(unfused *row, position at) {
  find_sequence(row, at);
  if (row->in_a_sequence) read_query(&row->at, row->q);
  for (int64_t key = row->keys.first; key < row->keys.end; key++) {
    const uint16_t *k = kv_row(row, FT_K, key);
    double dot = 0;
    for (int64_t i = 0; i < row->work->problem.head_dim; i++) dot += row->q[i] * row->decoded[k[i]];
    row->dots[key] = dot * key_descale(row, FT_K, key) *
                     descale_at(row->work, FT_Q, row->at.sequence.number, row->at.head, row->at.row);
  }
}

static double score_of(const unfused *row, int64_t key, int precision) {
  const flasht_problem *problem = &row->work->problem;
  if (is_hidden(&row->at, key)) return -INFINITY;
  double score = round_to(row, precision, round_to(row, precision, row->dots[key]) * problem->scale);
  if (problem->softcap > 0) score = round_to(row, precision, problem->softcap * tanh(score / problem->softcap));
  score = round_to(row, precision, modified_score(&row->at, key, score).value);
  return round_to(row, precision, score + score_shift(&row->at, key));
}

double attend(unfused *row, int precision, double out[MAX_COLUMNS]) {
  const flasht_problem *problem = &row->work->problem;
  const key_range keys = row->keys;
  const double sink = row->work->sinks && row->in_a_sequence ? row->work->sinks[row->at.head] : -INFINITY;
  double *weights = row->weights, top = sink;
  for (int i = 0; i < MAX_COLUMNS; i++) out[i] = 0;
  for (int64_t key = keys.first; key < keys.end; key++) top = fmax(top, weights[key] = score_of(row, key, precision));
  const double origin = top == -INFINITY ? 0 : top;
  double sum = exp(sink - origin);
  for (int64_t key = keys.first; key < keys.end; key++) sum += weights[key] = exp(weights[key] - origin);
  for (int64_t key = keys.first; key < keys.end; key++) {
    weights[key] = sum == 0 ? 0 : round_to(row, precision, weights[key] / sum);
    const double weight =
        round_to(row, precision, weights[key] * dropout_factor(&row->at, key)) * key_descale(row, FT_V, key);
    const uint16_t *v = kv_row(row, FT_V, key);
    for (int64_t i = 0; i < problem->value_dim; i++) out[i] += weight * row->decoded[v[i]];
  }
  for (int64_t i = 0; i < problem->value_dim; i++) out[i] = round_to(row, precision, out[i]);
  return origin + log(sum);
}

position position_of(const flasht_problem *problem, size_t index) {
  const int64_t rows = ft_extent_of(problem, FT_OUT).rows, head = (int64_t)index / rows;
  return (position){head / problem->heads, head % problem->heads, (int64_t)index % rows};
}
