// Holds a workload's gradients to the accuracy rule of docs/semantics.md.
#ifndef FLASHT_GRADIENT_REFERENCE_H
#define FLASHT_GRADIENT_REFERENCE_H

#include "check/workload.h"

typedef enum { OF_Q, OF_K, OF_V, OF_BIAS, OF_SINKS, GRADIENT_COUNT } gradient_id;

typedef struct {
  size_t rows_checked;
  double max_error[GRADIENT_COUNT], baseline_error[GRADIENT_COUNT];
} gradient_accuracy;

// Zeroes d_out and d_lse outside as many rows as `budget` multiply-adds allow, since only the others cost any checking.
void thin_gradients(workload *work, double budget);

// Every element must be written, and nothing between rows. Fails with the reason if the rule is broken.
bool check_gradients(const workload *work, gradient_accuracy *result, ft_error *error);

#endif
