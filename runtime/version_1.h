// Kernels from packs of FlashT 0.1.0 address a ragged tensor or a cache from before its first row.
#ifndef FLASHT_VERSION_1_H
#define FLASHT_VERSION_1_H

#include "generator/key.h"
#include "runtime/params.h"

bool ft_is_version_1(const ft_record *record);

// Whether that release's kernel for the key has a fault that later ones lack. It then serves only as a last resort.
bool ft_is_faulty_in_version_1(const ft_key *key);

// Turns filled parameters into what such a kernel expects, with its maps. Refuses a call that could fault.
bool ft_address_for_version_1(const flasht_problem *problem, const ft_record *record, ft_params *params,
                              ft_error *error);

// Such a forward kernel writes no residual, so this queues zeros for it.
bool ft_clear_residual_for_version_1(const flasht_problem *problem, void *stream, ft_error *error);

#endif
