// What libFuzzer calls.
#include "tests/fuzz/harness.h"

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size) {
  const ft_bytes input = copy_of(data, size);
  read_input(input);
  free(input.data);
  return 0;
}
