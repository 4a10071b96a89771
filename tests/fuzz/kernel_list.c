// A list is refused by its line, or its kernels read the same when they are written out again.
#include "generator/kernel_list.h"

#include "tests/fuzz/harness.h"

bool read_input(ft_bytes input) {
  ft_error error;
  ft_kernel_list list = {0};
  const bool taken = ft_parse_kernel_list("list", input.data, input.size, &list, &error);
  REQUIRE(taken || strstr(error.message, "list, line ") || strstr(error.message, "not plain text"));
  for (size_t i = 0; i < list.count; i++) {
    ft_key key;
    ft_overrides overrides;
    REQUIRE(ft_parse_key(ft_format_key(&list.at[i].key).text, &key, &error));
    REQUIRE(memcmp(&key, &list.at[i].key, sizeof key) == 0);
    REQUIRE(ft_parse_overrides(list.at[i].overrides.text, &overrides, &error));
    REQUIRE(strcmp(overrides.text, list.at[i].overrides.text) == 0);
  }
  free(list.at);
  return taken;
}
