#include "generator/build.h"

#include <stdio.h>
#include <stdlib.h>

#include "generator/templates.h"

bool ft_begin_build(const ft_key *key, const char *overrides, ft_build *build, ft_error *error) {
  *build = (ft_build){.key = ft_format_key(key), .overrides = overrides};
  for (ft_mod_kind kind = 0; kind < FT_MOD_KINDS; kind++) {
    const ft_mod *mod = ft_find_mod(key->mods[kind], kind);
    build->mods[kind] = mod ? mod->text : NULL;
  }
  return ft_render(FT_RENDER_KERNEL, key, overrides, &build->source, error);
}

bool ft_compile_build(ft_build *build, ft_error *error) {
  return ft_nvrtc_compile(build->source.text, build->source.target, &build->cubin, &build->resources, error);
}

bool ft_describe_build(ft_build *build, uint32_t cubin, ft_entry *entry, ft_error *error) {
  const ft_templates *templates = ft_get_templates(error);
  const ft_nvrtc *nvrtc = ft_get_nvrtc(error);
  if (!templates || !nvrtc) return false;
  snprintf(build->resources_text, sizeof build->resources_text, "registers=%d spill_bytes=%d serialized=%d",
           build->resources.registers, build->resources.spill_bytes, build->resources.serialized);
  *entry = (ft_entry){.cubin = cubin,
                      .text = {[FT_KEY] = build->key.text,
                               [FT_OVERRIDES] = build->overrides,
                               [FT_SCHEDULE] = build->source.schedule,
                               [FT_RECORD] = build->source.record,
                               [FT_TEMPLATES] = templates->digest,
                               [FT_COMPILER] = nvrtc->version,
                               [FT_RESOURCES] = build->resources_text,
                               [FT_MASK_MOD_TEXT] = build->mods[FT_MASK_MOD],
                               [FT_SCORE_MOD_TEXT] = build->mods[FT_SCORE_MOD]}};
  return true;
}

void ft_end_build(ft_build *build) {
  ft_free_rendering(&build->source);
  free(build->cubin.data);
  build->cubin = (ft_bytes){0};
}

bool ft_build_single_pack(const ft_key *key, const char *overrides, ft_bytes *file, ft_error *error) {
  ft_build build;
  ft_entry entry;
  const bool ok = ft_begin_build(key, overrides, &build, error) && ft_compile_build(&build, error) &&
                  ft_describe_build(&build, 0, &entry, error) &&
                  ft_encode_pack(&entry, 1, &build.cubin, 1, file, error);
  ft_end_build(&build);
  return ok;
}
