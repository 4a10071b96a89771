#include "cli/reference.h"

#include <inttypes.h>
#include <math.h>
#include <stdlib.h>

#include "cli/cache_reference.h"
#include "cli/half.h"
#include "cli/inputs.h"

enum { MAX_COLUMNS = 576, FEWEST_ROWS = 8, FLOAT64 = -1, FLOAT32 = -2 };

typedef struct {
  int64_t batch, head, row;
} position;

typedef struct {
  const workload *work;
  float decoded[1 << 16];
  query at;  // the row in hand
  key_range keys;
  bool in_a_sequence;
  double *dots, *weights;  // one for each key
  double worst_excess;     // error beyond the rounding of the result
  position worst;
  bool lse_wrong;
  double squared_error, squared_reference;
} checker;

// `precision` is a dtype, FLOAT32 or FLOAT64.
static double round_to(const checker *check, int precision, double value) {
  if (precision == FLOAT64) return value;
  return precision == FLOAT32 ? (float)value : check->decoded[half_encode(precision, value)];
}

static const uint16_t *kv_row(const checker *check, ft_tensor_id id, int64_t key) {
  const workload *work = check->work;
  const int64_t kv_head = check->at.head / (work->problem.heads / work->problem.kv_heads);
  return (work->appended[id] ? work->appended[id] : work->host[id]) +
         key_offset(work, id, &check->at.sequence, kv_head, key);
}

static void find_sequence(checker *check, position at) {
  const workload *work = check->work;
  int64_t number = at.batch;
  for (int64_t step = INT64_C(1) << 30; work->offsets[0] && step > 0; step /= 2)
    if (number + step < work->problem.batch && work->offsets[0][number + step] <= at.row) number += step;
  check->in_a_sequence = false;
  check->keys = (key_range){0, 0};
  if (work->problem.batch == 0) return;
  check->at = (query){work, view_sequence(work, number), at.head, at.row};
  check->at.row -= check->at.sequence.q_start;
  check->in_a_sequence = check->at.row >= 0 && check->at.row < check->at.sequence.problem.q_length;
  if (check->in_a_sequence) check->keys = keys_seen(&check->at.sequence.problem, check->at.row);
}

static void compute_dots(checker *check) {
  double q[MAX_COLUMNS] = {0};
  if (check->in_a_sequence) read_query(&check->at, q);
  for (int64_t key = check->keys.first; key < check->keys.end; key++) {
    const uint16_t *k = kv_row(check, FT_K, key);
    double dot = 0;
    for (int64_t i = 0; i < check->work->problem.head_dim; i++) dot += q[i] * check->decoded[k[i]];
    check->dots[key] = dot;
  }
}

static double score_of(const checker *check, int64_t key, int precision) {
  const flasht_problem *problem = &check->work->problem;
  if (is_hidden(&check->at, key)) return -INFINITY;
  double score = round_to(check, precision, round_to(check, precision, check->dots[key]) * problem->scale);
  if (problem->softcap > 0) score = round_to(check, precision, problem->softcap * tanh(score / problem->softcap));
  return round_to(check, precision, score + score_shift(&check->at, key));
}

// Unfused attention for one row, rounding wherever a framework would store a tensor. Returns the LSE.
static double attend(checker *check, int precision, double out[MAX_COLUMNS]) {
  const flasht_problem *problem = &check->work->problem;
  const key_range keys = check->keys;
  const double sink = check->work->sinks && check->in_a_sequence ? check->work->sinks[check->at.head] : -INFINITY;
  double *weights = check->weights, top = sink;
  for (int i = 0; i < MAX_COLUMNS; i++) out[i] = 0;
  for (int64_t key = keys.first; key < keys.end; key++) top = fmax(top, weights[key] = score_of(check, key, precision));
  if (top == -INFINITY) return top;
  double sum = exp(sink - top);
  for (int64_t key = keys.first; key < keys.end; key++) sum += weights[key] = exp(weights[key] - top);
  for (int64_t key = keys.first; key < keys.end; key++) {
    const double weight =
        round_to(check, precision, round_to(check, precision, weights[key] / sum) * dropout_factor(&check->at, key));
    const uint16_t *v = kv_row(check, FT_V, key);
    for (int64_t i = 0; i < problem->value_dim; i++) out[i] += weight * check->decoded[v[i]];
  }
  for (int64_t i = 0; i < problem->value_dim; i++) out[i] = round_to(check, precision, out[i]);
  return top + log(sum);
}

static position position_of(const flasht_problem *problem, size_t index) {
  const int64_t rows = ft_extent_of(problem, FT_OUT).rows, head = (int64_t)index / rows;
  return (position){head / problem->heads, head % problem->heads, (int64_t)index % rows};
}

#define AT_FORMAT "batch %" PRId64 ", head %" PRId64 ", row %" PRId64
#define AT(at) (at).batch, (at).head, (at).row

static void check_row(checker *check, size_t index, accuracy *result, ft_error *error) {
  const flasht_problem *problem = &check->work->problem;
  const position at = position_of(problem, index);
  double exact[MAX_COLUMNS], baseline[MAX_COLUMNS], baseline_total = 0;
  find_sequence(check, at);
  compute_dots(check);
  const double lse = attend(check, FLOAT64, exact);
  attend(check, problem->dtype, baseline);
  for (int64_t i = 0; i < problem->value_dim; i++) baseline_total += baseline[i];
  if (!isfinite(baseline_total)) attend(check, FLOAT32, baseline);

  const uint16_t *out = workload_row(check->work, FT_OUT, at.batch, at.head, at.row);
  for (int64_t i = 0; i < problem->value_dim; i++) {
    const double miss = fabs(check->decoded[out[i]] - exact[i]);
    const double excess = miss - half_spacing(problem->dtype, exact[i]) / 2;
    if (excess > check->worst_excess) check->worst_excess = excess, check->worst = at;
    result->max_error = fmax(result->max_error, miss);
    result->baseline_error = fmax(result->baseline_error, fabs(baseline[i] - exact[i]));
    check->squared_error += miss * miss;
    check->squared_reference += exact[i] * exact[i];
  }
  result->rows_checked++;
  const double found = check->work->lse[index];
  if (!problem->lse || found == lse) return;
  result->lse_error = fmax(result->lse_error, fabs(found - lse));
  if (!check->lse_wrong && !(isfinite(lse) && fabs(found - lse) <= 0x1p-7 + 0x1p-21 * fabs(lse))) {
    check->lse_wrong = true;
    ft_set_error(error, FT_INVALID, "the LSE of " AT_FORMAT " is %.9g, not %.9g", AT(at), found, lse);
  }
}

static bool check_coverage(const checker *check, ft_error *error) {
  const workload *work = check->work;
  for (size_t index = 0; index < work->rows; index++) {
    const position at = position_of(&work->problem, index);
    const uint16_t *out = workload_row(work, FT_OUT, at.batch, at.head, at.row);
    bool finite = !work->problem.lse || !isnan(work->lse[index]);
    for (int64_t i = 0; i < work->problem.value_dim; i++) finite &= isfinite(check->decoded[out[i]]) != 0;
    if (!finite) return FT_FAIL(error, FT_INVALID, AT_FORMAT " is unwritten or not finite", AT(at));
  }
  size_t written = 0;
  for (size_t i = 0; i < work->elements[FT_OUT]; i++) written += work->host[FT_OUT][i] != HALF_NAN;
  return written == work->rows * (size_t)work->problem.value_dim ||
         FT_FAIL(error, FT_INVALID, "memory between the rows of the output was overwritten");
}

// One row from each of several equal stretches, and always the first and the last.
static bool check_sample(checker *check, double budget, accuracy *result, ft_error *error) {
  const flasht_problem *problem = &check->work->problem;
  const size_t rows = check->work->rows;
  const double row_cost = (double)(problem->kv_length + 1) * (double)(problem->head_dim + 2 * problem->value_dim + 64);
  const size_t samples = (size_t)fmin((double)rows, fmax(budget / row_cost, FEWEST_ROWS));
  uint64_t state = rows;
  for (size_t i = 0; i < samples; i++) {
    const size_t first = i * rows / samples, end = (i + 1) * rows / samples;
    size_t index = i == 0 ? 0 : first + next_random(&state) % (end - first);
    if (end == rows) index = rows - 1;
    check_row(check, index, result, error);
  }
  result->rms_error = check->squared_reference > 0 ? sqrt(check->squared_error / check->squared_reference) : 0;
  if (check->lse_wrong) return false;
  const double allowed = 2 * result->baseline_error + 1e-5;
  return check->worst_excess <= allowed ||
         FT_FAIL(error, FT_INVALID, AT_FORMAT " is off by %.3g beyond rounding, and the accuracy rule allows %.3g",
                 AT(check->worst), check->worst_excess, allowed);
}

bool check_accuracy(const workload *work, double budget, accuracy *result, ft_error *error) {
  *result = (accuracy){0};
  const size_t keys = (size_t)(ft_extent_of(&work->problem, FT_K).rows + work->problem.kv_length) + 1;
  checker *check = calloc(1, sizeof *check);
  double *per_key = calloc(2 * keys, sizeof *per_key);
  bool ok = (check && per_key) || FT_OUT_OF_MEMORY(error);
  if (ok) {
    check->work = work;
    check->dots = per_key;
    check->weights = per_key + keys;
    for (size_t bits = 0; bits < FT_COUNT(check->decoded); bits++)
      check->decoded[bits] = half_decode(work->problem.dtype, (uint16_t)bits);
    ok = check_append(work, error) && check_coverage(check, error) && check_sample(check, budget, result, error);
  }
  free(per_key);
  free(check);
  return ok;
}
