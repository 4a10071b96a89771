// Validation: everything that can be refused without a GPU.
#ifndef FLASHT_PROBLEM_H
#define FLASHT_PROBLEM_H

#include "generator/key.h"
#include "runtime/tensors.h"

enum { FT_MAX_SIZE = 1000000000 };  // kernels add two sizes in an int

// Copies the caller's struct, whatever release it is from, fills in the defaults and checks the result.
// Pointers may still be NULL. `device` is negative if it is left to us.
bool ft_resolve_problem(const flasht_problem *given, flasht_problem *problem, ft_error *error);

// The same, whatever pass the caller's struct names.
bool ft_resolve_for_pass(const flasht_problem *given, int pass, flasht_problem *problem, ft_error *error);

// These take a problem whose sizes are resolved.
ft_shape ft_shape_of(const flasht_problem *problem);
bool ft_may_have_shape(const flasht_problem *problem, ft_shape shape);  // at these sizes or smaller ones
ft_key ft_key_of(const flasht_problem *problem, int arch);
ft_key ft_whole_key_of(const flasht_problem *problem, int arch);  // with the features that its pass ignores

#endif
