// From the command line to a key, and to a problem on a GPU.
#ifndef FLASHT_SETUP_H
#define FLASHT_SETUP_H

#include "check/gpu.h"
#include "cli/options.h"
#include "runtime/problem.h"

// The key that the first value of each list makes.
ft_key first_key(const options *given);

bool problem_from_options(const options *given, flasht_problem *problem, ft_error *error);

// For the shape class that the problem falls in.
bool print_plan(const options *given, const flasht_problem *problem, ft_error *error);

// Refuses a GPU that contradicts --arch.
const ft_device *open_matching_gpu(const options *given, ft_error *error);

void print_problem(const flasht_problem *problem, const char *key, const char *schedule);

#endif
