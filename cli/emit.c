#include <string.h>

#include "cli/commands.h"
#include "cli/output.h"
#include "cli/setup.h"
#include "generator/build.h"

static bool write_cubin(const options *given, const ft_key *key, const destination *to, ft_error *error) {
  if (!given->output) return FT_FAIL(error, FT_INVALID, "--cubin needs -o FILE");
  ft_build build;
  const bool ok = ft_begin_build(key, given->overrides.text, &build, error) && ft_compile_build(&build, error) &&
                  write_destination(to, build.cubin, error);
  ft_end_build(&build);
  return ok;
}

bool command_emit(const options *given, ft_error *error) {
  const ft_key key = ft_essential_key(first_key(given));
  destination to = {.kind = TO_STANDARD_OUTPUT};
  if (given->output && !choose_destination(given, &to, error)) return false;
  if (given->cubin) return write_cubin(given, &key, &to, error);
  const char *function = given->plan ? FT_RENDER_PLAN : FT_RENDER_KERNEL;
  if (given->params_header) function = FT_RENDER_PARAMS;
  ft_rendering rendering;
  if (!ft_render(function, &key, given->overrides.text, &rendering, error)) return false;
  const bool ok = write_destination(&to, (ft_bytes){rendering.text, strlen(rendering.text)}, error);
  ft_free_rendering(&rendering);
  return ok;
}
