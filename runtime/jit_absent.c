#include "runtime/jit.h"

void ft_suit_compiler_to_driver(int cuda_version) { (void)cuda_version; }

bool ft_edited_templates(const char **digest, ft_error *error) {
  *digest = NULL;
  return !ft_environment("FLASHT_TEMPLATES") ||
         FT_FAIL(error, FT_NO_KERNEL, "FLASHT_TEMPLATES is set, and this libflasht is pack-only: unset it");
}

bool ft_find_cached(const ft_key *key, const char *overrides, ft_pack *pack) {
  (void)key, (void)overrides, (void)pack;
  return false;
}

bool ft_can_compile(const ft_key *key, const char *overrides, ft_error *error) {
  (void)key, (void)overrides;
  return FT_FAIL(error, FT_NO_KERNEL,
                 "this libflasht is pack-only: build the kernel with `flasht pack`, and name the pack in FLASHT_PACKS");
}

bool ft_compile(const ft_key *key, const char *overrides, ft_pack *pack, ft_error *error) {
  (void)pack;
  return ft_can_compile(key, overrides, error);
}
