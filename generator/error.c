#include "generator/error.h"

#include <stdarg.h>
#include <stdio.h>
#include <string.h>

void ft_set_error(ft_error *error, ft_failure kind, const char *format, ...) {
  char message[sizeof error->message];
  va_list arguments;
  va_start(arguments, format);
  vsnprintf(message, sizeof message, format, arguments);
  va_end(arguments);
  memcpy(error->message, message, strlen(message) + 1);
  error->kind = kind;
}
