// From a resolved problem to the kernel's parameters.
#ifndef FLASHT_RUNTIME_PARAMS_H
#define FLASHT_RUNTIME_PARAMS_H

#include "generated/params.h"
#include "runtime/work.h"

// Everything but the tensor maps.
void ft_fill_params(const flasht_problem *problem, const ft_work *work, void *workspace, ft_params *params);

#endif
