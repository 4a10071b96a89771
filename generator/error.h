// How internal functions fail: they return false or NULL, and describe the cause in an ft_error.
#ifndef FLASHT_ERROR_H
#define FLASHT_ERROR_H

#include <stdbool.h>

// In the order of flasht_status.
typedef enum {
  FT_OK,
  FT_INVALID,
  FT_UNSUPPORTED,
  FT_DRIVER,
  FT_NO_KERNEL,
  FT_COMPILE,
  FT_PACK,
  FT_SYSTEM,
} ft_failure;

typedef struct {
  ft_failure kind;
  char message[2048];
} ft_error;

// The arguments may include error->message, to add context to an earlier failure.
__attribute__((format(printf, 3, 4))) void ft_set_error(ft_error *error, ft_failure kind, const char *format, ...);

// Macros, so that static analysis sees the result.
#define FT_FAIL(...) (ft_set_error(__VA_ARGS__), false)
#define FT_OUT_OF_MEMORY(error) FT_FAIL(error, FT_SYSTEM, "out of host memory")

#define FT_COUNT(array) (sizeof(array) / sizeof(array)[0])

#endif
