#include "check/gradient_reference.h"

#include <math.h>
#include <stdlib.h>
#include <string.h>

#include "check/half.h"
#include "check/inputs.h"
#include "check/unfused.h"

static const ft_tensor_id TENSORS[] = {[OF_Q] = FT_D_Q, [OF_K] = FT_D_K, [OF_V] = FT_D_V, [OF_BIAS] = FT_D_BIAS};

// Each is indexed as the workload's own, gaps included.
typedef struct {
  double *of[GRADIENT_COUNT];
  double sink_variance;  // that the rounding of the output causes, over all heads
} gradients;

static size_t count_of(const workload *work, gradient_id id) {
  if (id != OF_SINKS) return work->elements[TENSORS[id]];
  return work->d_sinks ? (size_t)work->problem.heads : 0;
}

void thin_gradients(workload *work, double budget) {
  const flasht_problem *problem = &work->problem;
  const double row_cost = 6 * (double)(problem->kv_length + 1) * (double)(problem->head_dim + problem->value_dim + 64);
  const uint64_t stride = (uint64_t)ceil((double)work->rows / fmax(budget / row_cost, 8));
  uint64_t state = work->rows;
  for (size_t index = 0; index < work->rows; index++) {
    if (next_random(&state) % stride == 0 || index + 1 == work->rows) continue;
    const position at = position_of(problem, index);
    memset(workload_row(work, FT_D_OUT, at.batch, at.head, at.row), 0, (size_t)problem->value_dim * FT_ELEMENT_BYTES);
    if (work->d_lse) work->d_lse[index] = 0;
  }
}

// Puts each weight's gradient in `spare`, adds to dV, and returns the weighted mean of those gradients.
static double through_values(unfused *row, int precision, const uint16_t *d_out, const gradients *sums) {
  const workload *work = row->work;
  const int64_t kv_head = row->at.head / (work->problem.heads / work->problem.kv_heads);
  double mean = 0;
  for (int64_t key = row->keys.first; key < row->keys.end; key++) {
    const uint16_t *v = kv_row(row, FT_V, key);
    const double factor = dropout_factor(&row->at, key), weight = round_to(row, precision, row->weights[key] * factor);
    double *d_v = sums->of[OF_V] + key_offset(work, FT_D_V, &row->at.sequence, kv_head, key), dot = 0;
    for (int64_t i = 0; i < work->problem.value_dim; i++) {
      dot += (double)row->decoded[d_out[i]] * row->decoded[v[i]];
      d_v[i] += weight * row->decoded[d_out[i]];
    }
    row->spare[key] = round_to(row, precision, round_to(row, precision, dot) * factor);
    mean += row->weights[key] * row->spare[key];
  }
  return mean;
}

static void through_scores(const unfused *row, int precision, double delta, double *d_q, const gradients *sums) {
  const workload *work = row->work;
  const flasht_problem *problem = &work->problem;
  const int64_t kv_head = row->at.head / (problem->heads / problem->kv_heads);
  for (int64_t key = row->keys.first; key < row->keys.end; key++) {
    double gradient = round_to(row, precision, row->weights[key] * (row->spare[key] - delta));
    if (work->host[FT_D_BIAS]) {
      const float *cell = workload_cell(work, FT_D_BIAS, row->at.sequence.number, row->at.head, row->at.row, key);
      sums->of[OF_BIAS][cell - (const float *)work->host[FT_D_BIAS]] += gradient;
    }
    const double score = round_to(row, precision, round_to(row, precision, row->dots[key]) * problem->scale);
    const double capped = problem->softcap > 0 ? round_to(row, precision, tanh(score / problem->softcap)) : 0;
    if (work->mods[FT_SCORE_MOD] && gradient != 0) {
      const dual modified = modified_score(&row->at, key, problem->softcap > 0 ? problem->softcap * capped : score);
      gradient = round_to(row, precision, gradient * modified.slope);
    }
    gradient = round_to(row, precision, gradient * (1 - capped * capped));
    gradient = round_to(row, precision, gradient * problem->scale);
    const uint16_t *k = kv_row(row, FT_K, key);
    double *d_k = sums->of[OF_K] + key_offset(work, FT_D_K, &row->at.sequence, kv_head, key);
    for (int64_t i = 0; i < problem->head_dim; i++) {
      d_q[i] += gradient * row->decoded[k[i]];
      d_k[i] += gradient * row->q[i];
    }
  }
}

static bool has_gradient(const workload *work, size_t index, const uint16_t *d_out) {
  bool any = work->d_lse && work->d_lse[index] != 0;
  for (int64_t i = 0; i < work->problem.value_dim; i++) any |= d_out[i] != 0;
  return any;
}

// Returns the rows that took part.
static size_t differentiate(unfused *row, int precision, gradients *sums) {
  const workload *work = row->work;
  size_t rows = 0;
  for (gradient_id id = 0; id < GRADIENT_COUNT; id++) memset(sums->of[id], 0, count_of(work, id) * sizeof(double));
  for (size_t index = 0; index < work->rows; index++) {
    const position at = position_of(&work->problem, index);
    const uint16_t *d_out = workload_row(work, FT_D_OUT, at.batch, at.head, at.row);
    if (!has_gradient(work, index, d_out)) continue;
    rows++;
    take_row(row, at);
    if (!row->in_a_sequence) continue;
    double out[MAX_COLUMNS];
    const double lse = attend(row, precision, out);
    const double mean = through_values(row, precision, d_out, sums);
    double variance = pow(half_spacing(work->problem.dtype, mean), 2) / 12;
    for (int64_t i = 0; i < work->problem.value_dim; i++)
      variance += pow(half_spacing(work->problem.dtype, out[i]) * row->decoded[d_out[i]], 2) / 12;
    const double delta = mean - (work->d_lse ? work->d_lse[index] : 0);
    const uint16_t *d_q = workload_row(work, FT_D_Q, at.batch, at.head, at.row);
    through_scores(row, precision, delta, sums->of[OF_Q] + (d_q - work->host[FT_D_Q]), sums);
    if (!work->d_sinks || lse == -INFINITY) continue;
    const double share = round_to(row, precision, exp(work->sinks[at.head] - lse));
    sums->of[OF_SINKS][at.head] -= round_to(row, precision, share * delta);
    sums->sink_variance += share * share * variance;
  }
  return rows;
}

static bool are_finite(const unfused *row, const gradients *sums) {
  bool finite = true;
  for (gradient_id id = 0; id < GRADIENT_COUNT; id++)
    for (size_t i = 0; i < count_of(row->work, id); i++) finite &= isfinite(sums->of[id][i]) != 0;
  return finite;
}

static void measure_baseline(unfused *row, const gradients *exact, gradients *baseline, gradient_accuracy *result) {
  const int dtype = row->work->problem.dtype;
  differentiate(row, dtype, baseline);
  if (!are_finite(row, baseline)) differentiate(row, FLOAT32, baseline);
  for (gradient_id id = 0; id < GRADIENT_COUNT; id++)
    for (size_t i = 0; i < count_of(row->work, id); i++)
      result->baseline_error[id] =
          fmax(result->baseline_error[id], fabs(round_to(row, dtype, baseline->of[id][i]) - exact->of[id][i]));
}

static bool compare(const unfused *row, gradient_id id, const double *exact, gradient_accuracy *result,
                    ft_error *error) {
  const workload *work = row->work;
  const char *name = id == OF_SINKS ? "d_sinks" : ft_tensor_name(TENSORS[id]);
  const void *found = id == OF_SINKS ? (const void *)work->d_sinks : work->host[TENSORS[id]];
  const int dtype = work->problem.dtype;
  size_t written = 0, worst = 0;
  double worst_excess = 0;
  for (size_t i = 0; i < count_of(work, id); i++) {
    if (id <= OF_V && ((const uint16_t *)found)[i] == HALF_NAN) continue;
    written++;
    const double miss = fabs(read_number(work, id <= OF_V ? dtype : FLASHT_FP32, found, (int64_t)i) - exact[i]);
    if (!isfinite(miss)) return FT_FAIL(error, FT_INVALID, "element %zu of %s is not finite", i, name);
    const double excess = miss - half_spacing(dtype, exact[i]) / 2;
    if (excess > worst_excess) worst_excess = excess, worst = i;
    result->max_error[id] = fmax(result->max_error[id], miss);
  }
  const ft_extent extent = ft_extent_of(&work->problem, TENSORS[id <= OF_V ? id : OF_Q]);
  if (id <= OF_V && written != (size_t)(extent.batch * extent.rows * extent.heads * extent.columns))
    return FT_FAIL(error, FT_INVALID, "%s is partly unwritten, or memory between its rows was overwritten", name);
  const double allowed = 3 * result->baseline_error[id] + 1e-5;
  return worst_excess <= allowed ||
         FT_FAIL(error, FT_INVALID,
                 "element %zu of %s (%.3g) is off by %.3g beyond rounding, and the accuracy rule allows %.3g", worst,
                 name, exact[worst], worst_excess, allowed);
}

bool check_gradients(const workload *work, gradient_accuracy *result, ft_error *error) {
  *result = (gradient_accuracy){0};
  gradients exact = {0}, baseline = {0};
  unfused *row = create_unfused(work);
  bool ok = row != NULL;
  for (gradient_id id = 0; id < GRADIENT_COUNT; id++) {
    exact.of[id] = malloc((count_of(work, id) + 1) * sizeof(double));
    baseline.of[id] = malloc((count_of(work, id) + 1) * sizeof(double));
    ok &= exact.of[id] && baseline.of[id];
  }
  if (ok || FT_OUT_OF_MEMORY(error)) {
    result->rows_checked = differentiate(row, FLOAT64, &exact);
    // Sinks have so few gradients that the baseline's error in them is often small by luck.
    result->baseline_error[OF_SINKS] = 2 * sqrt(exact.sink_variance);
    measure_baseline(row, &exact, &baseline, result);
  }
  for (gradient_id id = 0; id < GRADIENT_COUNT; id++) {
    ok = ok && compare(row, id, exact.of[id], result, error);
    free(exact.of[id]);
    free(baseline.of[id]);
  }
  free(row);
  return ok;
}
