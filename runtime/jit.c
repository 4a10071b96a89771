#include "runtime/jit.h"

#include "generator/build.h"
#include "generator/templates.h"
#include "runtime/disk_cache.h"
#include "runtime/settings.h"

void ft_suit_compiler_to_driver(int cuda_version) { ft_suit_nvrtc_to_driver(cuda_version); }

bool ft_edited_templates(const char **digest, ft_error *error) {
  const ft_templates *templates = ft_get_templates(error);
  *digest = templates && templates->directory ? templates->digest : NULL;
  return templates != NULL;
}

bool ft_find_cached(const ft_key *key, const char *overrides, ft_pack *pack) {
  return ft_read_cache(key, overrides, pack);
}

bool ft_can_compile(const ft_key *key, const char *overrides, ft_error *error) {
  // The planner goes first: if it refuses, nothing else would help.
  if (!ft_check_plan(key, overrides, error)) return false;
  const ft_settings *settings = ft_get_settings(error);
  if (!settings) return false;
  if (!settings->jit)
    return FT_FAIL(error, FT_NO_KERNEL,
                   "FLASHT_JIT=0 forbids compiling: build the kernel with `flasht pack`, and name the pack in "
                   "FLASHT_PACKS");
  return ft_get_nvrtc(error) != NULL;
}

bool ft_compile(const ft_key *key, const char *overrides, ft_pack *pack, ft_error *error) {
  ft_bytes file;
  if (!ft_can_compile(key, overrides, error) || !ft_build_single_pack(key, overrides, &file, error)) return false;
  ft_write_cache(key, overrides, file);
  return ft_open_pack(file, "", pack, error);
}
