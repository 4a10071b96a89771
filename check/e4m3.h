// A workload's e4m3 tensors. The host holds them in the problem's 16-bit dtype, which has all their values.
#ifndef FLASHT_CLI_E4M3_H
#define FLASHT_CLI_E4M3_H

#include "check/workload.h"

bool is_e4m3(const workload *work, ft_tensor_id id);

// Rounds the host's values too, so that a reference sees what the GPU does.
bool upload_e4m3(const workload *work, ft_tensor_id id, ft_error *error);
bool download_e4m3(const workload *work, ft_tensor_id id, uint16_t *to, ft_error *error);

// How many floats a descale tensor spans.
int64_t descale_span(const flasht_problem *problem, ft_tensor_id id);

// Takes FT_Q, FT_K or FT_V, and a row of a sequence. It is 1 where there are no descales.
double descale_at(const workload *work, ft_tensor_id id, int64_t sequence, int64_t head, int64_t row);

#endif
