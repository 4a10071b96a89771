// Unfused attention, one row at a time, in float64 or with the roundings that a framework would make.
#ifndef FLASHT_UNFUSED_H
#define FLASHT_UNFUSED_H

#include "check/scores.h"

// A precision is a dtype, or one of the last two.
enum { MAX_COLUMNS = 576, FLOAT64 = -1, FLOAT32 = -2 };

// A row of the output, as the tensor indexes it.
typedef struct {
  int64_t batch, head, row;
} position;

typedef struct {
  const workload *work;
  query at;  // the row in hand
  bool in_a_sequence;
  key_range keys;
  double q[MAX_COLUMNS];
  double *dots, *weights, *spare;  // one for each key
  float decoded[1 << 16];
} unfused;

// Release it with free().
unfused *create_unfused(const workload *work);

// `index` counts as the LSE does.
position position_of(const flasht_problem *problem, size_t index);
void take_row(unfused *row, position at);

double round_to(const unfused *row, int precision, double value);
const uint16_t *kv_row(const unfused *row, ft_tensor_id id, int64_t key);

// Returns the LSE, and leaves the weights from before dropout in `weights`.
double attend(unfused *row, int precision, double out[MAX_COLUMNS]);

#endif
