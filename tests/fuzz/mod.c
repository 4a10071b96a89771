// A mod is refused, or its canonical text reads as itself and can be evaluated anywhere.
#include "check/mods.h"
#include "tests/fuzz/harness.h"

static void evaluate(const ft_mod *mod) {
  static const int64_t TABLE[16] = {INT64_MIN, -1, INT64_MAX};
  const int64_t place[FT_VARIABLE_COUNT] = {0, 1, 2, INT32_MAX, 0, -1, 3, 4};
  flasht_mod values = {.integers = {INT32_MIN, -1}};
  for (int i = 0; i < FT_MOD_TABLES; i++) values.tables[i] = (flasht_table){TABLE, {2, 2, 2, 2}};
  evaluate_mod(mod, &values, place, 0.5);
}

bool read_input(ft_bytes input) {
  bool taken = false;
  for (ft_mod_kind kind = 0; kind < FT_MOD_KINDS; kind++) {
    ft_error error;
    ft_mod mod, again;
    if (ft_parse_mod(input.data, kind, &mod, &error)) {
      taken = true;
      REQUIRE(ft_parse_mod(mod.text, kind, &again, &error) && strcmp(mod.text, again.text) == 0);
      REQUIRE(!strpbrk(mod.text, "#\"\\{}\r\n"));
      evaluate(&mod);
      free(again.text);
    } else {
      REQUIRE(strstr(error.message, ft_mod_names[kind]));
    }
    free(mod.text);
  }
  return taken;
}
