// A table is refused by its line, or has distinct rows that the planner takes or refuses without a fault.
#include "generator/render.h"
#include "generator/tuning.h"
#include "tests/fuzz/harness.h"

bool read_input(ft_bytes input) {
  ft_error error;
  ft_kernel_list rows;
  const bool taken = ft_parse_tuning("table", input.data, input.size, &rows, &error);
  REQUIRE(taken || strstr(error.message, "table, line ") || strstr(error.message, "not plain text"));
  for (size_t i = 0; taken && i < rows.count; i++)
    for (size_t j = 0; j < i; j++) REQUIRE(!ft_rows_clash(&rows.at[i], &rows.at[j]));
  if (taken && rows.count > 0) {
    const ft_request *row = &rows.at[input.size % rows.count];  // one only: planning is slow
    REQUIRE(ft_check_plan(&row->key, row->overrides.text, &error) || error.kind == FT_UNSUPPORTED);
  }
  free(rows.at);
  return taken;
}
