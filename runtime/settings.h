// The runtime's environment variables, read once.
#ifndef FLASHT_SETTINGS_H
#define FLASHT_SETTINGS_H

#include <limits.h>

#include "generator/error.h"

typedef enum { FT_LOG_OFF, FT_LOG_LOADS, FT_LOG_CALLS } ft_log_level;

typedef struct {
  bool jit, plain;
  ft_log_level log;
  char cache_directory[PATH_MAX];  // empty if there is nowhere to put one
  char record[PATH_MAX];           // the list of kernels used, or empty
} ft_settings;

const ft_settings *ft_get_settings(ft_error *error);

// Writes a line to standard error, if FLASHT_LOG asks for this level.
__attribute__((format(printf, 2, 3))) void ft_log(ft_log_level level, const char *format, ...);

#endif
