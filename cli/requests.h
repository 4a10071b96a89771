// The kernels that a command line names, by its options or by lists, for `pack` and `tune`.
#ifndef FLASHT_REQUESTS_H
#define FLASHT_REQUESTS_H

#include "cli/options.h"
#include "generator/kernel_list.h"

// Gives at least one, sorted and feasible. Free `requests->at` whether or not this succeeds.
bool gather_requests(const options *given, ft_kernel_list *requests, ft_error *error);

// Also drops repeats, so that the order of the options or the lines leaves no trace.
void sort_requests(ft_kernel_list *requests);

// Adds the list's line to a failure, and returns false.
bool blame_line(const ft_request *request, ft_error *error);

#endif
