// From the command line to a problem on a GPU, for `run` and `profile`.
#ifndef FLASHT_SETUP_H
#define FLASHT_SETUP_H

#include "check/gpu.h"
#include "cli/options.h"
#include "runtime/problem.h"

bool problem_from_options(const options *given, flasht_problem *problem, ft_error *error);

// For the shape class that the problem falls in.
bool print_plan(const options *given, const flasht_problem *problem, ft_error *error);

// Refuses a GPU that contradicts --arch.
const ft_device *open_matching_gpu(const options *given, ft_error *error);

void print_problem(const flasht_problem *problem, const char *key, const char *schedule);

#endif
