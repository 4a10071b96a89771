#include "check/reference.h"

#include <inttypes.h>
#include <math.h>
#include <stdlib.h>

#include "check/cache_reference.h"
#include "check/half.h"
#include "check/inputs.h"
#include "check/unfused.h"

enum { FEWEST_ROWS = 8 };

// In e4m3 the rule bounds the relative RMS error, and a weight's rounding shows in the LSE. Over only a few rows, the
// error may be that of the worst rounding. A quantizer rounds q, k and v as well.
enum { ROWS_FOR_AN_AVERAGE = 32 };
static const double E4M3_RMS_ERROR = 0.03, E4M3_ROUNDING = 1. / 16, QUANTIZED_RMS_ERROR = 0.065,
                    QUANTIZED_LSE_ERROR = 0.25;

typedef struct {
  const workload *work;
  unfused *row;
  double worst_excess;  // error beyond the rounding of the result
  position worst;
  bool lse_wrong;
  size_t rows_with_keys;
  double squared_error, squared_reference;
} checker;

#define AT_FORMAT "batch %" PRId64 ", head %" PRId64 ", row %" PRId64
#define AT(at) (at).batch, (at).head, (at).row

static bool has_e4m3_weights(const flasht_problem *problem) {
  return problem->q_dtype == FLASHT_E4M3 || problem->quantize;
}

static double allowed_lse_error(const flasht_problem *problem, double lse) {
  if (!has_e4m3_weights(problem)) return 0x1p-7 + 0x1p-21 * fabs(lse);
  return (problem->quantize ? QUANTIZED_LSE_ERROR : E4M3_ROUNDING) + 0x1p-8 * fabs(lse);  // scores are 14-bit sums
}

static bool check_e4m3_error(const checker *check, double found, ft_error *error) {
  double allowed = check->work->problem.quantize ? QUANTIZED_RMS_ERROR : E4M3_RMS_ERROR;
  if (check->rows_with_keys < ROWS_FOR_AN_AVERAGE) allowed += E4M3_ROUNDING - E4M3_RMS_ERROR;
  return (found <= allowed && (check->squared_reference > 0 || check->squared_error == 0)) ||
         FT_FAIL(error, FT_INVALID, "the relative RMS error is %.3g, and the accuracy rule allows %.3g", found,
                 allowed);
}

static void check_row(checker *check, size_t index, accuracy *result, ft_error *error) {
  const flasht_problem *problem = &check->work->problem;
  const position at = position_of(problem, index);
  double exact[MAX_COLUMNS], baseline[MAX_COLUMNS], baseline_total = 0;
  take_row(check->row, at);
  const double lse = attend(check->row, FLOAT64, exact);
  attend(check->row, problem->dtype, baseline);
  for (int64_t i = 0; i < problem->value_dim; i++) baseline_total += baseline[i];
  if (!isfinite(baseline_total)) attend(check->row, FLOAT32, baseline);

  const uint16_t *out = workload_row(check->work, FT_OUT, at.batch, at.head, at.row);
  for (int64_t i = 0; i < problem->value_dim; i++) {
    const double miss = fabs(check->row->decoded[out[i]] - exact[i]);
    const double excess = miss - half_spacing(problem->dtype, exact[i]) / 2;
    if (excess > check->worst_excess) check->worst_excess = excess, check->worst = at;
    result->max_error = fmax(result->max_error, miss);
    result->baseline_error = fmax(result->baseline_error, fabs(baseline[i] - exact[i]));
    check->squared_error += miss * miss;
    check->squared_reference += exact[i] * exact[i];
  }
  result->rows_checked++;
  check->rows_with_keys += check->row->keys.first < check->row->keys.end;
  const double found = check->work->lse[index];
  if (!problem->lse || found == lse) return;
  result->lse_error = fmax(result->lse_error, fabs(found - lse));
  if (!check->lse_wrong && !(isfinite(lse) && fabs(found - lse) <= allowed_lse_error(problem, lse))) {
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
    for (int64_t i = 0; i < work->problem.value_dim; i++) finite &= isfinite(check->row->decoded[out[i]]) != 0;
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
    size_t index = i == 0 || end == first ? first : first + next_random(&state) % (end - first);
    if (end == rows) index = rows - 1;
    check_row(check, index, result, error);
  }
  result->rms_error = check->squared_reference > 0 ? sqrt(check->squared_error / check->squared_reference) : 0;
  if (check->lse_wrong) return false;
  if (has_e4m3_weights(problem)) return check_e4m3_error(check, result->rms_error, error);
  const double allowed = 2 * result->baseline_error + 1e-5;
  return check->worst_excess <= allowed ||
         FT_FAIL(error, FT_INVALID, AT_FORMAT " is off by %.3g beyond rounding, and the accuracy rule allows %.3g",
                 AT(check->worst), check->worst_excess, allowed);
}

bool check_accuracy(const workload *work, double budget, accuracy *result, ft_error *error) {
  *result = (accuracy){0};
  checker check = {.work = work, .row = create_unfused(work)};
  if (!check.row) return FT_OUT_OF_MEMORY(error);
  const bool ok =
      check_append(work, error) && check_coverage(&check, error) && check_sample(&check, budget, result, error);
  free(check.row);
  return ok;
}
