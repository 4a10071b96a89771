// The list of used kernels that FLASHT_RECORD names.
#ifndef FLASHT_RECORDING_H
#define FLASHT_RECORDING_H

#include "generator/key.h"

// Appends a line, unless the file has that kernel already. Several processes may do so at once.
bool ft_record_kernel(const char *path, const ft_key *key, const char *overrides, ft_error *error);

// Whether that should succeed, found out without writing.
bool ft_can_record(const char *path, ft_error *error);

#endif
