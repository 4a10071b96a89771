#include <stdio.h>
#include <string.h>

#include "cli/commands.h"
#include "generator/files.h"
#include "generator/render.h"

bool command_emit(const options *given, ft_error *error) {
  const ft_key key = first_key(given);
  const char *function = given->plan ? FT_RENDER_PLAN : FT_RENDER_KERNEL;
  if (given->params_header) function = FT_RENDER_PARAMS;
  ft_rendering rendering;
  if (!ft_render(function, ft_format_key(&key).text, given->overrides.text, &rendering, error)) return false;
  bool ok = true;
  if (given->output) ok = ft_write_file(given->output, (ft_bytes){rendering.text, strlen(rendering.text)}, error);
  else fputs(rendering.text, stdout);
  ft_free_rendering(&rendering);
  return ok;
}
