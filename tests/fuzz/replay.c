// Stands in for libFuzzer: the reader must take each seed, and survive it cut short or with a byte changed.
#include "tests/fuzz/harness.h"

enum { PLACES = 1500 };

int main(int count, char **arguments) {
  REQUIRE(count > 1);
  for (int i = 1; i < count; i++) {
    ft_error error;
    ft_bytes seed;
    REQUIRE(ft_read_file(arguments[i], SIZE_MAX, &seed, &error) && read_input(seed));
    for (size_t at = 0; at < seed.size && at < PLACES; at++) {
      const ft_bytes cut = copy_of(seed.data, at), changed = copy_of(seed.data, seed.size);
      changed.data[at] = (char)(changed.data[at] ^ 1 << at % 8);
      read_input(cut), read_input(changed);
      free(cut.data), free(changed.data);
    }
    free(seed.data);
  }
  return 0;
}
