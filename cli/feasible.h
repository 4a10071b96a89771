// Which of the kernels that a command names can exist.
#ifndef FLASHT_FEASIBLE_H
#define FLASHT_FEASIBLE_H

#include "cli/options.h"
#include "generator/kernel_list.h"

// Leaves out, and names, an impossible combination of values that each make some other kernel, such as sm_75 with
// bf16 among several architectures and dtypes. Any other refusal by the planner is a failure.
bool keep_feasible(const options *given, ft_kernel_list *requests, ft_error *error);

#endif
