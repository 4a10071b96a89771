// Where -o leads, and whether writing there would lose anything.
#ifndef FLASHT_OUTPUT_H
#define FLASHT_OUTPUT_H

#include <limits.h>

#include "cli/options.h"
#include "generator/files.h"

typedef enum {
  TO_FILE,    // replaced whole, or not at all
  TO_STREAM,  // a pipe, a device or an open descriptor, which is written where it stands
  TO_STANDARD_OUTPUT,
} destination_kind;

typedef struct {
  destination_kind kind;
  char path[PATH_MAX];  // past any symbolic links
} destination;

// Call it before the work, which a late failure would waste. It changes no file.
bool choose_destination(const options *given, destination *result, ft_error *error);

bool write_destination(const destination *to, ft_bytes contents, ft_error *error);

#endif
