// Holds a workload's results to the accuracy rule of docs/semantics.md.
#ifndef FLASHT_REFERENCE_H
#define FLASHT_REFERENCE_H

#include "check/scores.h"

typedef struct {
  size_t rows_checked;
  double max_error, rms_error;  // against float64; the second is relative
  double baseline_error;        // the largest that unfused attention in the same dtype makes
  double lse_error;
} accuracy;

// Compares as many rows as `budget` multiply-adds allow. Every row must be written, and nothing between rows.
// Fails with the reason if the rule is broken; `result` is filled in either way.
bool check_accuracy(const workload *work, double budget, accuracy *result, ft_error *error);

#endif
